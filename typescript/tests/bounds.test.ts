import { AsnParser } from "@peculiar/asn1-schema";
import { afterEach, expect, test, vi } from "vitest";

import { TooLarge } from "../src/errors.ts";
import { utf8 } from "../src/formats/bytes.ts";
import { fromJson } from "../src/formats/schema.ts";
import { MAX_CERTIFICATE } from "../src/generated/pki.ts";
import { Evidence, Policy, SimulatedRoots, TdxQuote } from "../src/generated/records.ts";
import { MAX_CRL } from "../src/generated/snp.ts";
import { verify } from "../src/vendors/tdx.ts";
import { EVIDENCE } from "./conformance/suites.ts";

afterEach(() => vi.restoreAllMocks());

/** An object identifier. The library makes a kilobyte of objects for each byte of it. */
function arcs(count: number): Buffer {
  const head = Buffer.from([6, 0x83, count >> 16, (count >> 8) & 255, count & 255]);
  return Buffer.concat([head, Buffer.alloc(count, 1)]);
}

const list = arcs(MAX_CRL).toString("hex");
const block = arcs(MAX_CERTIFICATE / 2).toString("base64");
const chain = `-----BEGIN CERTIFICATE-----\n${block}\n-----END CERTIFICATE-----\n`.repeat(4);

test.each(
  Object.entries({
    root_ca_crl: list,
    pck_crl: list,
    tcb_info_issuer_chain: chain,
    qe_identity_issuer_chain: chain,
    pck_certificate_chain: chain,
  }),
)("a host's long %s is refused unread", (field, forged) => {
  type Input = { now: number; evidence: { quote: unknown }; service: { simulated: unknown } };
  const { now, evidence, service } = EVIDENCE[0]!.input as Input;
  const roots = fromJson(utf8(JSON.stringify(service.simulated)), SimulatedRoots, "the roots");
  const quote = fromJson(utf8(JSON.stringify(evidence.quote)), TdxQuote, "the quote");
  const collateral = JSON.stringify({
    ...(JSON.parse(quote.collateral) as object),
    [field]: forged,
  });
  const policy = fromJson(utf8("{}"), Policy, "the policy");
  const parse = vi.spyOn(AsnParser, "parse");
  expect(() => verify({ ...quote, collateral }, policy, roots, now)).toThrow(TooLarge);
  expect(parse.mock.calls.filter(([der]) => der.byteLength > MAX_CERTIFICATE / 2)).toEqual([]);
});

test("a host's long statement is refused unread", () => {
  const statement = Buffer.alloc((64 << 10) + 1).toString("base64");
  const forged = utf8(JSON.stringify({ ...(EVIDENCE[0]!.input.evidence as object), statement }));
  expect(() => fromJson(forged, Evidence, "it")).toThrow("at most 65536 at statement");
});
