/**
 * The vendors' signatures, each checked once. WebCrypto cannot serve, since dcap-qvl is synchronous.
 * So they are plain JavaScript, but for the costly step of ECDSA where Node's OpenSSL can take it.
 */

import { DER } from "@noble/curves/abstract/der.js";
import { p256, p384 } from "@noble/curves/nist.js";
import { sha384 } from "@noble/hashes/sha2.js";
import { base64urlnopad } from "@scure/base";
import { mgf1, PKCS1_SHA256, PKCS1_SHA384, PKCS1_SHA512, PSS } from "micro-rsa-dsa-dh/rsa.js";

import { digest } from "../formats/bytes.ts";
import { memo } from "./memo.ts";

type Scheme = (key: Uint8Array, message: Uint8Array, signature: Uint8Array) => boolean;

function once(scheme: Scheme): Scheme {
  const checked = memo<boolean>();
  return (...parts) =>
    checked(parts.map(digest).join(), () => {
      try {
        return scheme(...parts);
      } catch {
        return false; // The key or the signature is not of this scheme.
      }
    });
}

function ecdsa(curve: typeof p256, bits: 256 | 384, format: "der" | "compact"): Scheme {
  return once((key, message, encoded) => {
    // One library reads the key and the signature, so that every device takes the same encodings.
    const point = curve.Point.fromBytes(key).toBytes(false);
    const signature = curve.Signature.fromBytes(encoded, format).toBytes("compact");
    const native = globalThis.process?.getBuiltinModule?.("node:crypto");
    if (!native) return curve.verify(signature, message, point, { lowS: false });
    const part = (at: number) => base64urlnopad.encode(point.subarray(at, at + bits / 8));
    const jwk = { kty: "EC", crv: `P-${bits}`, x: part(1), y: part(1 + bits / 8) };
    const options = { key: jwk, format: "jwk", dsaEncoding: "ieee-p1363" } as const;
    return native.verify(`sha${bits}`, message, options, signature);
  });
}

function rsa(padding: Pick<typeof PKCS1_SHA256, "verify">): Scheme {
  return once((key, message, signature) => {
    const { r: n, s: e } = DER.toSig(key); // An RSAPublicKey is two integers too.
    return padding.verify({ n, e }, message, signature);
  });
}

export const p256Der = /* @__PURE__ */ ecdsa(p256, 256, "der");
export const p384Der = /* @__PURE__ */ ecdsa(p384, 384, "der");
export const p384Compact = /* @__PURE__ */ ecdsa(p384, 384, "compact");
export const pssSha384 = /* @__PURE__ */ rsa(
  /* @__PURE__ */ PSS(sha384, /* @__PURE__ */ mgf1(sha384), 48),
);
export const pkcs1Sha256 = /* @__PURE__ */ rsa(PKCS1_SHA256);
export const pkcs1Sha384 = /* @__PURE__ */ rsa(PKCS1_SHA384);
export const pkcs1Sha512 = /* @__PURE__ */ rsa(PKCS1_SHA512);
