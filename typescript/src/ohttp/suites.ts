/** The HPKE algorithms (RFC 9180) that a gateway can offer. */

import { ed25519 } from "@noble/curves/ed25519.js";
import * as noble from "@panva/hpke-noble";
import {
  AEAD_AES_128_GCM,
  AEAD_AES_256_GCM,
  type AEADFactory,
  CipherSuite,
  type KDFFactory,
  KEM_DHKEM_P256_HKDF_SHA256,
  type KEMFactory,
} from "hpke";
import type { ResponseCrypto } from "ohttp-ts";

import { FormatError, NetworkError } from "../errors.ts";
import { reason } from "../formats/bytes.ts";
import type { KeyConfig } from "../formats/keyconfig.ts";
import { P256, X25519, XWING } from "../generated/hpke.ts";

// X25519 and the log share this table. The default size takes a first verification 25 ms more.
ed25519.Point.BASE.precompute(3);

const KEMS: Record<number, KEMFactory> = {
  [XWING]: noble.KEM_MLKEM768_X25519,
  [X25519]: noble.KEM_DHKEM_X25519_HKDF_SHA256,
  // A client takes this only from a node without X-Wing, so WebCrypto saves every page its bytes.
  [P256]: KEM_DHKEM_P256_HKDF_SHA256,
};
const KDFS: Record<number, KDFFactory> = {
  1: noble.KDF_HKDF_SHA256,
  2: noble.KDF_HKDF_SHA384,
  3: noble.KDF_HKDF_SHA512,
};
const WEB_AEADS: Record<number, AEADFactory> = { 1: AEAD_AES_128_GCM, 2: AEAD_AES_256_GCM };

/** Gateways offer AES first, so only a device without WebCrypto loads the ciphers in JavaScript. */
async function aeadOf(id: number): Promise<AEADFactory | undefined> {
  if (WEB_AEADS[id] && typeof globalThis.crypto?.subtle?.encrypt === "function")
    return WEB_AEADS[id];
  try {
    return (await import("../vendors/bundled/ciphers.js")).AEADS[id];
  } catch (error) {
    throw new NetworkError(`the ciphers did not load: ${reason(error)}`);
  }
}

/** Returns the first suite that a key offers, and its KDF and AEAD for the response. */
export async function suiteOf(key: KeyConfig): Promise<[CipherSuite, ResponseCrypto]> {
  const [kdfId = 0, aeadId = 0] = key.suites[0] ?? [];
  const [kem, kdf, aead] = [KEMS[key.kemId], KDFS[kdfId], await aeadOf(aeadId)];
  if (!kem || !kdf || !aead) throw new FormatError("the gateway's key has no known suite");
  return [new CipherSuite(kem, kdf, aead), { kdf, aead }];
}
