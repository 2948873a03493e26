/**
 * Verifies fixed, short certificate chains. General path validators refuse AMD's VCEKs, which have
 * serial number 0 and no key identifiers. Signatures are remembered; dates are checked on each use.
 *
 * The ASN.1 library can take seconds over a few kilobytes, so it reads only what a vendor signed.
 */

import { DER } from "@noble/curves/abstract/der.js";
import { AlgorithmIdentifier, BasicConstraints, type Time } from "@peculiar/asn1-x509";
import { Certificate as X509, CertificateList, id_ce_basicConstraints } from "@peculiar/asn1-x509";

import { FormatError } from "../errors.ts";
import { digest, equal, limit, parsing, toHex } from "../formats/bytes.ts";
import { MAX_CERTIFICATE } from "../generated/pki.ts";
import { MAX_CRL } from "../generated/snp.ts";
import { requireCurrent } from "../verify/dates.ts";
import { AsnParser, AsnSerializer, bytesOf } from "./asn1.ts";

const MAX_ALGORITHM = 128; // AMD's, with its parameters, has 72 bytes.
const [SEQUENCE, BIT_STRING] = [0x30, 3];

export interface Signed {
  readonly tbs: Uint8Array;
  readonly algorithm: AlgorithmIdentifier;
  readonly signature: Uint8Array;
}

export interface Certificate extends Signed {
  readonly role: string; // What messages call it.
  readonly issuer: string; // Names are DER, in hex.
  readonly subject: string;
  readonly validity: readonly [number, number];
  readonly names: readonly string[]; // The values in its subject.
  readonly serial: string;
  readonly key: Uint8Array; // A point, or an RSAPublicKey.
  readonly isCa: boolean;
  readonly extensions: ReadonlyMap<string, Uint8Array>;
}

export interface Crl {
  readonly validity: readonly [number, number];
  readonly revoked: readonly string[];
}

/** Whether `key` made a signature. Each vendor has its own algorithms. */
export type SignedBy = (signed: Signed, key: Uint8Array) => boolean;

/** Reads a certificate that is trusted, or whose signature holds. */
export function loadCertificate(der: Uint8Array, role: string): Certificate {
  const signed = signedPart(der, role);
  return parsing(role, () => {
    const tbs = AsnParser.parse(der, X509).tbsCertificate;
    requireOneAlgorithm(signed, tbs.signature);
    const extensions = new Map(tbs.extensions?.map((e) => [e.extnID, bytesOf(e.extnValue)]));
    const constraints = extensions.get(id_ce_basicConstraints);
    return {
      ...signed,
      role,
      issuer: toHex(encoded(tbs.issuer)),
      subject: toHex(encoded(tbs.subject)),
      names: [...tbs.subject].flatMap((set) => [...set].map((each) => each.value.toString())),
      serial: toHex(bytesOf(tbs.serialNumber)),
      validity: [seconds(tbs.validity.notBefore), seconds(tbs.validity.notAfter)],
      key: bytesOf(tbs.subjectPublicKeyInfo.subjectPublicKey),
      isCa: !!constraints && AsnParser.parse(constraints, BasicConstraints).cA,
      extensions,
    };
  });
}

/** Reads a certificate that `issuer` issued. */
export function openCertificate(
  der: Uint8Array,
  role: string,
  issuer: Certificate,
  signedBy: SignedBy,
): Certificate {
  if (!issuer.isCa) throw new FormatError(`${issuer.role} may not issue certificates`);
  const opened = signedBy(signedPart(der, role), issuer.key) && loadCertificate(der, role);
  if (!opened || opened.issuer !== issuer.subject) {
    throw new FormatError(`${role} is not signed by ${issuer.role}`);
  }
  return opened;
}

/** Reads a list that `issuer` signed. One with no expiry counts as expired. */
export function openCrl(
  der: Uint8Array,
  what: string,
  issuer: Certificate,
  signedBy: SignedBy,
): Crl {
  const signed = signedPart(der, what, MAX_CRL);
  if (!signedBy(signed, issuer.key)) {
    throw new FormatError(`${what} is not signed by ${issuer.role}`);
  }
  return parsing(what, () => {
    const tbs = AsnParser.parse(der, CertificateList).tbsCertList;
    requireOneAlgorithm(signed, tbs.signature);
    return {
      validity: [seconds(tbs.thisUpdate), tbs.nextUpdate ? seconds(tbs.nextUpdate) : 0],
      revoked: (tbs.revokedCertificates ?? []).map((e) => toHex(bytesOf(e.userCertificate))),
    };
  });
}

/** Requires each certificate to be current, and returns when the first expires. */
export function requireAllCurrent(chain: Certificate[], now: number): number {
  for (const each of chain) requireCurrent(each.role, each.validity, "hardware", now);
  return Math.min(...chain.map((each) => each.validity[1]));
}

/** Cuts a certificate or a list in three, without reading the part that is signed. */
export function signedPart(der: Uint8Array, what: string, most: number = MAX_CERTIFICATE): Signed {
  limit(der, most, what);
  return parsing(what, () => {
    const { v: inside, l: after } = DER._tlv.decode(SEQUENCE, der);
    const [tbs, rest] = cut(inside);
    const [algorithm, last] = cut(rest);
    const { v: bits, l: more } = DER._tlv.decode(BIT_STRING, last);
    if (after.length || more.length) throw new Error("bytes follow its end");
    limit(algorithm, MAX_ALGORITHM, `the algorithm of ${what}`);
    return {
      tbs,
      algorithm: AsnParser.parse(algorithm, AlgorithmIdentifier),
      signature: bits.subarray(1),
    };
  });
}

/** The key that a certificate of version 3 claims, and the digest of its SubjectPublicKeyInfo. */
export function claimedKey(der: Uint8Array, role: string): { key: Uint8Array; sha256: string } {
  return parsing(role, () => {
    let fields: Uint8Array = DER._tlv.decode(SEQUENCE, signedPart(der, role).tbs).v;
    // Version, serial number, algorithm, issuer, validity and subject come first.
    for (let skipped = 0; skipped < 6; skipped++) fields = cut(fields)[1];
    const [info] = cut(fields);
    const [, bits] = cut(DER._tlv.decode(SEQUENCE, info).v);
    return { key: DER._tlv.decode(BIT_STRING, bits).v.subarray(1), sha256: digest(info) };
  });
}

/** Returns the first element of `der`, whole, and what follows it. */
function cut(der: Uint8Array): [Uint8Array, Uint8Array] {
  const rest = DER._tlv.decode(der[0] ?? 0, der).l;
  return [der.subarray(0, der.length - rest.length), rest];
}

/** No signature covers the outer one, and the library does not compare them. */
function requireOneAlgorithm({ algorithm }: Signed, inner: AlgorithmIdentifier): void {
  if (!equal(encoded(algorithm), encoded(inner))) throw new Error("it names two algorithms");
}

function encoded(value: object): Uint8Array {
  return bytesOf(AsnSerializer.serialize(value));
}

function seconds(time: Time): number {
  return time.getTime().getTime() / 1000;
}
