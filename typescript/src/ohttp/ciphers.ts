/** The HPKE algorithms that load on demand. scripts/bundle.js bundles this file apart. */

import * as noble from "@panva/hpke-noble";
import { type AEADFactory, KEM_DHKEM_P256_HKDF_SHA256, type KEMFactory } from "hpke";

import { P256 } from "../generated/hpke.ts";

// A client takes this only from a node without X-Wing. It needs WebCrypto.
export const KEMS: Record<number, KEMFactory> = { [P256]: KEM_DHKEM_P256_HKDF_SHA256 };

export const AEADS: Record<number, AEADFactory> = {
  1: noble.AEAD_AES_128_GCM,
  2: noble.AEAD_AES_256_GCM,
  3: noble.AEAD_ChaCha20Poly1305,
};
