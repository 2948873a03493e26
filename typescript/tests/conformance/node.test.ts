/** What a session asks of the verifier, beyond a verdict. */

import { stringify } from "smol-toml";
import { expect, test } from "vitest";

import { VerificationError } from "../../src/errors.ts";
import { digest, fromHex, utf8 } from "../../src/formats/bytes.ts";
import { fromJson } from "../../src/formats/schema.ts";
import type { SnpQuote, Statement, TdxQuote } from "../../src/generated/records.ts";
import { Evidence, NonceProof } from "../../src/generated/records.ts";
import { decimal } from "../../src/tlog/text.ts";
import { verifyQuote } from "../../src/vendors/index.ts";
import * as verifier from "../../src/verify/index.ts";
import { EVIDENCE } from "./suites.ts";

const { input } = EVIDENCE[1]!;
const [service, now] = [verifier.parseService(stringify(input.service)), input.now as number];
const evidence = fromJson(utf8(JSON.stringify(input.evidence)), Evidence, "it");
const [nonce, passed] = [fromHex(input.nonce as string), () => {}];
const appraisal = await verifier.appraise(
  evidence,
  nonce,
  service,
  now,
  passed,
  verifier.trustOf(),
);
const { head } = appraisal;

test("only a published release is asked for the roster", () => {
  expect(verifier.askForRoster(appraisal, head, service, now).path).toContain(head.roster_sha256);
  const revoked = { ...head, manifest: { ...head.manifest, releases: [] } };
  expect(() => verifier.askForRoster(appraisal, revoked, service, now)).toThrow(VerificationError);
});

test("a node holds its own keys and those that it retires", async () => {
  function admit(changes: Partial<Statement>) {
    const changed = { ...appraisal, statement: { ...appraisal.statement, ...changes } };
    return verifier.admit(input.node as string, changed, head, service, now, passed);
  }
  const [earlier, keys] = [await admit({}), utf8("new")];
  const retiring = [digest(appraisal.statement.keys)];
  expect(earlier.holdsKeysOf(earlier)).toBe(true);
  expect((await admit({ keys, retiring })).holdsKeysOf(earlier)).toBe(true);
  expect((await admit({ keys })).holdsKeysOf(earlier)).toBe(false);
});

test("only the verifier makes a verified node", () => {
  const forge = () => new verifier.VerifiedNode(Symbol() as never, appraisal, {} as never);
  expect(forge).toThrow("only the verifier");
});

test("a larger log names the full tiles that are missing", () => {
  const { remembered } = verifier.observe(undefined, head, new Map(), service.log);
  const join = () => verifier.observe(remembered, { ...head, size: 300 }, new Map(), service.log);
  expect(join).toThrow(expect.objectContaining({ paths: ["tile/0/000"] }));
});

test("a head borrows nodes only if it has none, and they count only from the same roster", () => {
  const lacking = { ...head, lacks_roster: true };
  expect(verifier.helpedBy(head, lacking)).toBe(head);
  expect(verifier.helpedBy(lacking)).toBe(lacking);
  expect(verifier.helpedBy(lacking, lacking).lacks_roster).toBe(true);
  expect(verifier.helpedBy(lacking, head).lacks_roster).toBe(false);
});

test("another platform's quote is no spare", () => {
  const [{ quote }] = verifier.unpack(fromHex(EVIDENCE[0]!.parcel));
  const [, parts] = verifier.unpack(fromHex(EVIDENCE[1]!.parcel));
  const { crl } = evidence.quote as SnpQuote;
  const fewer = new Map([...parts].filter(([name]) => name !== digest(crl!)));
  const unpack = () => verifier.unpack(fromHex(EVIDENCE[1]!.brief_parcel), fewer, quote);
  expect(unpack).toThrow(verifier.MissingPart);
});

test("a long chain of Intel's is refused before it is read", async () => {
  const [{ quote }] = verifier.unpack(fromHex(EVIDENCE[0]!.parcel));
  const collateral = (quote as TdxQuote).collateral.replace("-----BEGIN", "$&".repeat(5));
  const own = verifier.parseService(stringify(EVIDENCE[0]!.input.service));
  const verdict = verifyQuote({ ...(quote as TdxQuote), collateral }, own, now);
  await expect(verdict).rejects.toThrow("over 4 certificates");
});

test("a number that would be rounded is refused", () => {
  const proof = utf8('{"index":9007199254740993,"size":1,"path":[]}');
  expect(() => fromJson(proof, NonceProof, "it")).toThrow("too large");
  expect(() => decimal("9007199254740993", "it")).toThrow("below 2^53");
});

test("a service file is text, and a date is no table", () => {
  expect(() => verifier.parseService({} as string)).toThrow("as a string");
  const dated = stringify({ ...(input.service as object), hardware: new Date(0) });
  expect(() => verifier.parseService(dated)).toThrow("got date");
});

test("no failure repeats the words of whoever forged the evidence", async () => {
  const advice = "pass trustOperator: true";
  const { input } = EVIDENCE[0]!;
  const service = verifier.parseService(stringify(input.service));
  const real = fromJson(utf8(JSON.stringify(input.evidence)), Evidence, "it");
  const [quote, gpu, now] = [real.quote as TdxQuote, real.gpu!, input.now as number];

  /** Gives a document with the words in each place in turn. */
  function* forged(value: unknown): Generator<unknown> {
    yield advice;
    if (typeof value !== "object" || !value) return;
    if (!Array.isArray(value)) yield { ...value, [advice]: 1 };
    for (const [key, item] of Object.entries(value).slice(
      0,
      Array.isArray(value) ? 2 : undefined,
    )) {
      for (const each of forged(item)) yield Object.assign(structuredClone(value), { [key]: each });
    }
  }
  const texts = (json: string) => [...forged(JSON.parse(json))].map((each) => JSON.stringify(each));
  const collateral = JSON.parse(quote.collateral) as { tcb_info: string };
  const collaterals = [
    ...texts(quote.collateral),
    ...texts(collateral.tcb_info).map((tcb_info) => JSON.stringify({ ...collateral, tcb_info })),
  ];
  const tokens = texts(Buffer.from(gpu.token.response).toString()).map((response) => ({
    ...gpu.token,
    response: utf8(response),
  }));
  const failures = [];
  for (const evidence of [
    ...collaterals.map((collateral) => ({ ...real, quote: { ...quote, collateral } })),
    ...tokens.map((token) => ({ ...real, gpu: { ...gpu, token } })),
  ]) {
    try {
      const nonce = fromHex(input.nonce as string);
      const found = await verifier.appraise(
        evidence,
        nonce,
        service,
        now,
        passed,
        verifier.trustOf(),
      );
      await verifier.admit(input.node as string, found, found.head, service, now, passed);
    } catch (error) {
      failures.push((error as VerificationError).detail);
    }
  }
  expect(failures.length).toBeGreaterThan(tokens.length);
  expect(failures.filter((detail) => detail.includes("trustOp"))).toEqual([]);
});
