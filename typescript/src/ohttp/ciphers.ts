/** HPKE's AEADs in plain JavaScript, by their ids. scripts/bundle.js bundles this file apart. */

import * as noble from "@panva/hpke-noble";
import type { AEADFactory } from "hpke";

export const AEADS: Record<number, AEADFactory> = {
  1: noble.AEAD_AES_128_GCM,
  2: noble.AEAD_AES_256_GCM,
  3: noble.AEAD_ChaCha20Poly1305,
};
