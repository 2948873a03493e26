// HPKE suites by their identifiers. Node 20's WebCrypto has neither ML-KEM nor ChaCha20.
import * as noble from "@panva/hpke-noble";
import * as hpke from "hpke";

export const KEMS = new Map([
  [0x0020, hpke.KEM_DHKEM_X25519_HKDF_SHA256],
  [0x0010, hpke.KEM_DHKEM_P256_HKDF_SHA256],
  [0x647a, noble.KEM_MLKEM768_X25519],
]);

export const AEADS = new Map([
  [1, hpke.AEAD_AES_128_GCM],
  [2, hpke.AEAD_AES_256_GCM],
  [3, noble.AEAD_ChaCha20Poly1305],
]);

export function suite(kem, aead) {
  return new hpke.CipherSuite(KEMS.get(kem), hpke.KDF_HKDF_SHA256, AEADS.get(aead));
}

// With padding, ohttp-ts holds a short stream back until it closes.
export function options(padded) {
  return {
    maxMessageSize: 64 << 20,
    responseCrypto: { aead: [...AEADS.values()] },
    ...(padded ? {} : { padding: 0 }),
  };
}
