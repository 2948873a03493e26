import { existsSync, readFileSync } from "node:fs";
import { gunzipSync } from "node:zlib";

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
  ...(JSON.parse(gunzipSync(read("evidence-forged.json.gz")).toString()) as Suite[]),
];

const DATA = new URL("../../../../shared/data/attestation/", import.meta.url);

const READERS = {
  bytes: (data: Buffer) => data.toString("base64"),
  text: (data: Buffer) => data.toString(),
  hex: (data: Buffer) => Buffer.from(data.toString().trim(), "hex").toString("base64"),
  pem: (data: Buffer, index = 0) =>
    [...data.toString().matchAll(/BEGIN [^-]+-----([^-]+)/g)][index]![1]!.replace(/\s/g, ""),
  nonce: (data: Buffer) => (JSON.parse(data.toString()) as { nonce: string }).nonce,
  x5c(data: Buffer) {
    const { keys } = JSON.parse(data.toString()) as { keys: { kid: string; x5c: string[] }[] };
    return Object.fromEntries(keys.map(({ kid, x5c }) => [kid, x5c]));
  },
};

type Named = { file?: string; read: keyof typeof READERS; index?: number } | null;

/** Real evidence is kept outside the repository. Without it the cases are skipped, but not in CI. */
export const REAL: Suite[] =
  existsSync(DATA) || process.env.UNDERSEAL_NO_SKIPS
    ? (JSON.parse(read("evidence-real.json").toString(), (_, value: Named) =>
        value?.file
          ? READERS[value.read](readFileSync(new URL(value.file, DATA)), value.index)
          : value,
      ) as Suite[])
    : [];
