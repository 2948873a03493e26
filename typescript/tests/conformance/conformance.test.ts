import { describe, expect, test } from "vitest";

import { fromHex, utf8 } from "../../src/formats/bytes.ts";
import { fromJson } from "../../src/formats/schema.ts";
import { Evidence, Sighting } from "../../src/generated/records.ts";
import { findTwins, MissingPart, unpack } from "../../src/verify/index.ts";
import { deviation, type Suite } from "./run.ts";
import { EVIDENCE, read, REAL, SIMULATED } from "./suites.ts";

const json = (value: unknown) => utf8(JSON.stringify(value));

function run(suites: Suite[]): void {
  for (const { input, cases } of suites) {
    test.each(cases)("$name", async (each) => expect(await deviation(input, each)).toBeUndefined());
  }
}

describe("simulated evidence", () => run(SIMULATED));
describe.skipIf(!REAL.length)("real evidence", () => run(REAL));

test.each(EVIDENCE)("parcels %#", ({ input, parcel, brief_parcel }) => {
  const [evidence, parts] = unpack(fromHex(parcel));
  expect(evidence).toEqual(fromJson(json(input.evidence), Evidence, "it"));
  expect(unpack(fromHex(brief_parcel), parts)).toEqual([evidence, parts]);
  expect(() => unpack(fromHex(brief_parcel))).toThrow(MissingPart);
  const { quote } = evidence;
  const collateral = quote.platform === "tdx" ? utf8(quote.collateral) : quote.crl!;
  const fewer = new Map([...parts].filter(([, part]) => Buffer.compare(part, collateral)));
  expect(() => unpack(fromHex(brief_parcel), fewer)).toThrow(MissingPart);
  expect(unpack(fromHex(brief_parcel), fewer, quote)[0].quote).toEqual(quote);
});

type TwinsCase = { name: string; runs: number | null; sightings: { run: string }[] };

test.each(JSON.parse(read("twins.json").toString()) as TwinsCase[])("twins: $name", (given) => {
  const attested = { statement: "", quote: "" };
  const sightings = given.sightings.map((each) =>
    fromJson(json({ ...each, run: btoa(each.run), attested }), Sighting, "it"),
  );
  expect(findTwins("", sightings)?.runs ?? null).toBe(given.runs);
});
