/**
 * The little of node:crypto that dcap-qvl calls. The bundle puts this in place of the library's
 * own, which differs between Node and browsers, and checks the same signatures many times over.
 * All that Intel signs is ECDSA P-256 with SHA-256, so any other signature fails.
 */

import { sha256 } from "@noble/hashes/sha2.js";
import { base64, base64urlnopad } from "@scure/base";
import { Buffer } from "buffer";

import { concat } from "../formats/bytes.ts";
import { type Certificate, loadCertificate } from "./pki.ts";
import { p256Der } from "./signatures.ts";

export class X509Certificate {
  readonly publicKey: Uint8Array;
  readonly #parsed: Certificate;

  constructor(pem: string) {
    const der = base64.decode(pem.replace(/-----[A-Z ]+-----|\n/g, ""));
    this.#parsed = loadCertificate(der, "Intel's certificate");
    this.publicKey = this.#parsed.key;
  }

  verify(key: Uint8Array): boolean {
    return p256Der(key, this.#parsed.tbs, this.#parsed.signature);
  }
}

export function createVerify() {
  const pieces: Uint8Array[] = [];
  return {
    update: (data: Uint8Array) => void pieces.push(data),
    verify: (key: Uint8Array, signature: Uint8Array) => p256Der(key, concat(...pieces), signature),
  };
}

export function createHash() {
  return { update: (data: Uint8Array) => ({ digest: () => Buffer.from(sha256(data)) }) };
}

export function createPublicKey({ key }: { key: { x: string; y: string } }): Uint8Array {
  return concat(Uint8Array.of(4), base64urlnopad.decode(key.x), base64urlnopad.decode(key.y));
}
