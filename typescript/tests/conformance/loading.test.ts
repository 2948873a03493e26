import { afterEach, expect, test, vi } from "vitest";

import { EVIDENCE, SIMULATED } from "./suites.ts";

const FILES = ["tdx", "snp"].flatMap((name) => [`${name}.worker.js`, `${name}.js`]);

afterEach(() => vi.unstubAllGlobals());

/** The bundles that a new client loads to pass a node, and then to refuse a changed quote. */
async function loadedFor(input: Record<string, unknown>): Promise<string[]> {
  const loaded: string[] = [];
  vi.resetModules();
  for (const file of FILES) {
    vi.doMock(`../../src/vendors/bundled/${file}`, (real) => (loaded.push(file), real()));
  }
  const { deviation } = await import("./run.ts");
  expect(loaded).toEqual([]);
  expect(await deviation(input, { name: "", check: null, edits: [] })).toBeUndefined();
  const edits = [{ path: ["evidence", "quote", "raw"], flip: 200 }];
  expect(await deviation(input, { name: "", check: "hardware", edits })).toBeUndefined();
  return loaded;
}

const snp = SIMULATED.find(({ cases }) => cases[0]!.name === "snp: as it is")!.input;

test("a node loads only its own platform's verifier, as a worker", async () => {
  expect(await loadedFor(snp)).toEqual(["snp.worker.js"]);
  expect(await loadedFor(EVIDENCE[0]!.input)).toEqual(["tdx.worker.js"]);
});

test("where workers are forbidden, the verifier runs in this thread", async () => {
  vi.stubGlobal("Worker", function () {
    throw new Error("forbidden");
  });
  expect(await loadedFor(snp)).toEqual(["snp.worker.js", "snp.js"]);
});
