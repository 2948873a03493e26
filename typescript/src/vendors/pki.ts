/**
 * Verifies fixed, short certificate chains. General path validators refuse AMD's VCEKs, which have
 * serial number 0 and no key identifiers. Signatures are remembered; dates are checked on each use.
 */

import { DER } from "@noble/curves/abstract/der.js";
import { type AlgorithmIdentifier, BasicConstraints, type Time } from "@peculiar/asn1-x509";
import { Certificate as X509, CertificateList, id_ce_basicConstraints } from "@peculiar/asn1-x509";

import { FormatError } from "../errors.ts";
import { digest, equal, limit, parsing, toHex } from "../formats/bytes.ts";
import { MAX_CERTIFICATE } from "../generated/pki.ts";
import { MAX_CRL } from "../generated/snp.ts";
import { requireCurrent } from "../verify/dates.ts";
import { AsnParser, AsnSerializer, bytesOf } from "./asn1.ts";

export interface Signed {
  readonly tbs: Uint8Array;
  readonly algorithm: AlgorithmIdentifier;
  readonly signature: Uint8Array;
  readonly issuer: string; // Names are DER, in hex.
  readonly validity: readonly [number, number];
}

export interface Certificate extends Signed {
  readonly role: string; // What messages call it.
  readonly subject: string;
  readonly names: readonly string[]; // The values in its subject.
  readonly serial: string;
  readonly key: Uint8Array; // A point, or an RSAPublicKey.
  readonly keySha256: string; // Of the SubjectPublicKeyInfo.
  readonly isCa: boolean;
  readonly extensions: ReadonlyMap<string, Uint8Array>;
}

export interface Crl extends Signed {
  readonly revoked: readonly string[];
}

/** Whether `key` made a signature. Each vendor has its own algorithms. */
export type SignedBy = (signed: Signed, key: Uint8Array) => boolean;

export function loadCertificate(der: Uint8Array, role: string): Certificate {
  limit(der, MAX_CERTIFICATE, role);
  return parsing(role, () => {
    const parsed = AsnParser.parse(der, X509);
    const { tbsCertificate: tbs, tbsCertificateRaw, signatureValue } = parsed;
    requireWrapper(der, parsed.signatureAlgorithm, tbs.signature);
    const extensions = new Map(tbs.extensions?.map((e) => [e.extnID, bytesOf(e.extnValue)]));
    const constraints = extensions.get(id_ce_basicConstraints);
    return {
      role,
      tbs: bytesOf(tbsCertificateRaw!),
      algorithm: tbs.signature,
      signature: bytesOf(signatureValue),
      issuer: toHex(encoded(tbs.issuer)),
      subject: toHex(encoded(tbs.subject)),
      names: [...tbs.subject].flatMap((set) => [...set].map((each) => each.value.toString())),
      serial: toHex(bytesOf(tbs.serialNumber)),
      validity: [seconds(tbs.validity.notBefore), seconds(tbs.validity.notAfter)],
      key: bytesOf(tbs.subjectPublicKeyInfo.subjectPublicKey),
      keySha256: digest(encoded(tbs.subjectPublicKeyInfo)),
      isCa: !!constraints && AsnParser.parse(constraints, BasicConstraints).cA,
      extensions,
    };
  });
}

/** A list with no expiry counts as expired. */
export function loadCrl(der: Uint8Array, what: string): Crl {
  limit(der, MAX_CRL, what); // The library can make a kilobyte of objects from each byte.
  return parsing(what, () => {
    const parsed = AsnParser.parse(der, CertificateList);
    const { tbsCertList: tbs, tbsCertListRaw, signature } = parsed;
    requireWrapper(der, parsed.signatureAlgorithm, tbs.signature);
    return {
      tbs: bytesOf(tbsCertListRaw!),
      algorithm: tbs.signature,
      signature: bytesOf(signature),
      issuer: toHex(encoded(tbs.issuer)),
      validity: [seconds(tbs.thisUpdate), tbs.nextUpdate ? seconds(tbs.nextUpdate) : 0],
      revoked: (tbs.revokedCertificates ?? []).map((e) => toHex(bytesOf(e.userCertificate))),
    };
  });
}

/** Checks a chain, leaf first, whose last member the caller trusts. Returns its expiry. */
export function verifyChain(chain: Certificate[], signedBy: SignedBy, now: number): number {
  // From the top down: a forger's huge RSA key would take a minute to use.
  for (let at = chain.length - 1; at > 0; at--) {
    const [subject, issuer] = [chain[at - 1]!, chain[at]!];
    if (!issuer.isCa) throw new FormatError(`${issuer.role} may not issue certificates`);
    if (subject.issuer !== issuer.subject || !signedBy(subject, issuer.key)) {
      throw new FormatError(`${subject.role} is not signed by ${issuer.role}`);
    }
  }
  for (const each of chain) requireCurrent(each.role, each.validity, "hardware", now);
  return Math.min(...chain.map((each) => each.validity[1]));
}

/** No signature covers the bytes around the signed part, and the library does not look at them. */
function requireWrapper(der: Uint8Array, outer: object, signed: object): void {
  if (DER._tlv.decode(0x30, der).l.length) throw new Error("bytes follow its end");
  if (!equal(encoded(outer), encoded(signed))) throw new Error("it names two algorithms");
}

function encoded(value: object): Uint8Array {
  return bytesOf(AsnSerializer.serialize(value));
}

function seconds(time: Time): number {
  return time.getTime().getTime() / 1000;
}
