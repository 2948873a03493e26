import { expect, test } from "vitest";

import { FormatError } from "../src/errors.ts";
import { utf8 } from "../src/formats/bytes.ts";
import { fromJson, toJson } from "../src/formats/schema.ts";
import { NonceProof, Twins } from "../src/generated/records.ts";

const read = (json: string) => fromJson(utf8(json), NonceProof, "it");

test("reads a record", () => {
  const proof = read('{"index":0,"size":1,"path":["AQ=="]}');
  expect(proof).toEqual({ index: 0, size: 1, path: [Uint8Array.of(1)] });
});

test.each([
  ['{"index":0,"size":1.0,"path":[]}', "expected int, got float at size"],
  ['{"index":0,"size":1e0,"path":[]}', "expected int, got float at size"],
  ['{"index":0,"size":0,"path":[]}', "at least 1 at size"],
  ['{"index":0,"size":9007199254740993,"path":[]}', "too large"],
  ['{"index":0,"size":1,"path":["A"]}', "expected base64 at path[0]"],
  ['{"index":0,"size":1}', "missing field path"],
  ['{"index":0,"size":1,"path":[],"__proto__":1}', "unknown field __proto__"],
  ['{"index":0,"size":1,"path":["\\ud800"]}', "surrogate"],
  ['\ufeff{"index":0,"size":1,"path":[]}', "malformed"],
])("refuses %s", (json, cause) => {
  expect(() => read(json)).toThrow(FormatError);
  expect(() => read(json)).toThrow(cause);
});

test("reads back what it wrote", () => {
  const [run, sent] = [Uint8Array.of(1), { monotonic: 1.5, wall: 2 }];
  const attested = { statement: run, quote: run };
  const sightings = [{ run, age: 0.25, sent, received: sent, names: 1, attested }];
  const twins: Twins = { version: 1, hardware_id: "ab", runs: 2, sightings };
  expect(fromJson(toJson(twins, Twins), Twins, "it")).toEqual(twins);
});
