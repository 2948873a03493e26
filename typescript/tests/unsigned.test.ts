/** A long BOOLEAN takes the ASN.1 library seconds, so it must get nothing that a host made up. */

import { DER } from "@noble/curves/abstract/der.js";
import { AsnParser } from "@peculiar/asn1-schema";
import { stringify } from "smol-toml";
import { afterEach, expect, test, vi } from "vitest";

import { FormatError } from "../src/errors.ts";
import { fromHex, toHex, utf8 } from "../src/formats/bytes.ts";
import { fromJson } from "../src/formats/schema.ts";
import { Evidence, type SnpQuote, type TdxQuote } from "../src/generated/records.ts";
import { bytesOf } from "../src/vendors/asn1.ts";
import * as nvidia from "../src/vendors/nvidia.ts";
import * as snp from "../src/vendors/snp.ts";
import * as tdx from "../src/vendors/tdx.ts";
import { parseService } from "../src/verify/service.ts";
import { EVIDENCE } from "./conformance/suites.ts";

afterEach(() => vi.restoreAllMocks());

function vector(index: number) {
  const { now, evidence, service } = EVIDENCE[index]!.input;
  const { hardware, simulated } = parseService(stringify(service));
  const read = fromJson(utf8(JSON.stringify(evidence)), Evidence, "the evidence");
  return { ...read, trust: [hardware, simulated, now as number] as const };
}

const [intel, amd] = [vector(0), vector(1)];
const tdxQuote = intel.quote as TdxQuote;
const collateral = JSON.parse(tdxQuote.collateral) as Record<string, string>;
const PLANTED = DER._tlv.encode(1, "7f".repeat(200));

type Forge = (der: Uint8Array) => Uint8Array;

/** Adds to the fields of a SEQUENCE, or to those of its field at `place`. */
function plant(der: Uint8Array, place?: number): Uint8Array {
  const fields = [];
  for (let rest: Uint8Array = DER._tlv.decode(0x30, der).v; rest.length;) {
    const { l } = DER._tlv.decode(rest[0]!, rest);
    const field = rest.subarray(0, rest.length - l.length);
    fields.push(toHex(fields.length === place ? plant(field) : field));
    rest = l;
  }
  return fromHex(DER._tlv.encode(0x30, fields.join("") + (place === undefined ? PLANTED : "")));
}

/** Forges a chain's certificate at `place`. */
function inChain(pem: string, forge: Forge, place: number): string {
  let at = 0;
  return pem.replace(/(?<=BEGIN CERTIFICATE-----\n)[^-]+/g, (text) =>
    at++ === place
      ? `${Buffer.from(forge(Buffer.from(text, "base64"))).toString("base64")}\n`
      : text,
  );
}

function withCollateral(changes: Record<string, string>) {
  const changed = JSON.stringify({ ...collateral, ...changes });
  return tdx.verify({ ...tdxQuote, collateral: changed }, ...intel.trust);
}

const places = new Map<string, (forge: Forge) => unknown>();
for (const field of ["root_ca_crl", "pck_crl"]) {
  places.set(field, (forge) =>
    withCollateral({ [field]: toHex(forge(fromHex(collateral[field]!))) }),
  );
}
const chains = {
  tcb_info_issuer_chain: collateral.tcb_info_issuer_chain!,
  qe_identity_issuer_chain: collateral.qe_identity_issuer_chain!,
  pck_certificate_chain: /-----BEGIN[^]*-----\n/.exec(Buffer.from(tdxQuote.raw).toString())![0],
};
for (const [field, pem] of Object.entries(chains)) {
  for (const at of [0, 1]) {
    places.set(`${field}[${at}]`, (forge) => withCollateral({ [field]: inChain(pem, forge, at) }));
  }
}
for (const field of ["vcek", "ask", "ark", "crl"] as const) {
  const quote = amd.quote as SnpQuote;
  places.set(field, (forge) =>
    snp.verify({ ...quote, [field]: forge(quote[field]!) }, ...amd.trust),
  );
}
for (const at of [0, 1]) {
  places.set(`NVIDIA's chain[${at}]`, (forge) => {
    const { token, boot_quote } = intel.gpu!;
    const nonce = tdx.verify(boot_quote as TdxQuote, ...intel.trust).reportData.slice(32);
    const forged = [...token.chains].map(
      ([kid, chain]) => [kid, chain.map((der, n) => (n === at ? forge(der) : der))] as const,
    );
    const [, roots, now] = intel.trust;
    return nvidia.verify({ ...token, chains: new Map(forged) }, nonce, roots, now);
  });
}

test.each([...places])("what a host adds to %s is refused unread", (_, verify) => {
  verify((der) => der);
  const parse = vi.spyOn(AsnParser, "parse");
  // In the signed part, in the algorithm, and after the signature.
  for (const place of [0, 1, undefined]) {
    expect(() => verify((der) => plant(der, place))).toThrow(FormatError);
  }
  const read = parse.mock.calls.map(([der]) => toHex(bytesOf(der as ArrayBuffer)));
  expect(read.filter((der) => der.includes(PLANTED))).toHaveLength(0);
});

test("an empty chain in the collateral does not let the quote's own go unchecked", () => {
  expect(() => withCollateral({ pck_certificate_chain: "" })).toThrow("has no certificate");
});

// To make text of deeply nested lists takes time that grows with the square of their depth.
test.each(["tcb_info", "qe_identity"])("a date that a host puts in %s is never read", (field) => {
  const forged = JSON.stringify({ ...(JSON.parse(collateral[field]!) as object), issueDate: [[]] });
  const [json, date] = [vi.spyOn(JSON, "parse"), vi.spyOn(Date, "parse")];
  expect(() => withCollateral({ [field]: forged })).toThrow(FormatError);
  expect(date).not.toHaveBeenCalledWith([[]]);
  expect(json).not.toHaveBeenCalledWith(forged);
});
