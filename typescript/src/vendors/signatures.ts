/** Signatures in plain JavaScript, which runs where WebCrypto is missing. Each is checked once. */

import { DER } from "@noble/curves/abstract/der.js";
import { p256, p384 } from "@noble/curves/nist.js";
import { sha384 } from "@noble/hashes/sha2.js";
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

function ecdsa(curve: typeof p256, format: "der" | "compact"): Scheme {
  return once((key, message, signature) =>
    curve.verify(signature, message, key, { format, lowS: false }),
  );
}

function rsa(padding: Pick<typeof PKCS1_SHA256, "verify">): Scheme {
  return once((key, message, signature) => {
    const { r: n, s: e } = DER.toSig(key); // An RSAPublicKey is two integers too.
    return padding.verify({ n, e }, message, signature);
  });
}

export const p256Der = /* @__PURE__ */ ecdsa(p256, "der");
export const p384Der = /* @__PURE__ */ ecdsa(p384, "der");
export const p384Compact = /* @__PURE__ */ ecdsa(p384, "compact");
export const pssSha384 = /* @__PURE__ */ rsa(
  /* @__PURE__ */ PSS(sha384, /* @__PURE__ */ mgf1(sha384), 48),
);
export const pkcs1Sha256 = /* @__PURE__ */ rsa(PKCS1_SHA256);
export const pkcs1Sha384 = /* @__PURE__ */ rsa(PKCS1_SHA384);
export const pkcs1Sha512 = /* @__PURE__ */ rsa(PKCS1_SHA512);
