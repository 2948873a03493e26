/** The HPKE algorithms (RFC 9180) that a gateway can offer. */

import { ed25519 } from "@noble/curves/ed25519.js";
import * as noble from "@panva/hpke-noble";
import {
  AEAD_AES_128_GCM,
  AEAD_AES_256_GCM,
  type AEADFactory,
  CipherSuite,
  type KDFFactory,
  type KEMFactory,
} from "hpke";
import type { ResponseCrypto } from "ohttp-ts";

import { FormatError, NetworkError } from "../errors.ts";
import { reason } from "../formats/bytes.ts";
import type { KeyConfig } from "../formats/keyconfig.ts";
import { X25519, XWING } from "../generated/hpke.ts";

// X25519 and the log share this table. The default size takes a first verification 25 ms more.
ed25519.Point.BASE.precompute(3);

const KEMS: Record<number, KEMFactory> = {
  [XWING]: noble.KEM_MLKEM768_X25519,
  [X25519]: noble.KEM_DHKEM_X25519_HKDF_SHA256,
};
const KDFS: Record<number, KDFFactory> = {
  1: noble.KDF_HKDF_SHA256,
  2: noble.KDF_HKDF_SHA384,
  3: noble.KDF_HKDF_SHA512,
};
const WEB_AEADS: Record<number, AEADFactory> = { 1: AEAD_AES_128_GCM, 2: AEAD_AES_256_GCM };

/** Gateways offer X-Wing and AES first, so a device with WebCrypto seldom needs the others. */
async function others() {
  try {
    return await import("../vendors/bundled/ciphers.js");
  } catch (error) {
    throw new NetworkError(`the ciphers did not load: ${reason(error)}`);
  }
}

/** Returns the first suite that a key offers, and its KDF and AEAD for the response. */
export async function suiteOf(key: KeyConfig): Promise<[CipherSuite, ResponseCrypto]> {
  const [kdfId = 0, aeadId = 0] = key.suites[0] ?? [];
  const web = typeof globalThis.crypto?.subtle?.encrypt === "function";
  const kem = KEMS[key.kemId] ?? (await others()).KEMS[key.kemId];
  const kdf = KDFS[kdfId];
  const aead = (web ? WEB_AEADS[aeadId] : undefined) ?? (await others()).AEADS[aeadId];
  if (!kem || !kdf || !aead) throw new FormatError("the gateway's key has no known suite");
  return [new CipherSuite(kem, kdf, aead), { kdf, aead }];
}
