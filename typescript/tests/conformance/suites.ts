import { readFileSync } from "node:fs";

import type { Suite } from "./run.ts";

export const read = (name: string) =>
  readFileSync(new URL(`../../../docs/vectors/${name}`, import.meta.url));

export interface EvidenceFile extends Suite {
  expected: Record<string, unknown>;
  parcel: string;
  brief_parcel: string;
}

export const EVIDENCE = ["tdx", "snp", "dstack"].map(
  (name) => JSON.parse(read(`evidence-${name}.json`).toString()) as EvidenceFile,
);

export const SIMULATED: Suite[] = [
  ...EVIDENCE.map(({ input, cases, expected }) => ({
    input,
    cases: [{ name: "as it is", check: null, edits: [], expected }, ...cases],
  })),
];
