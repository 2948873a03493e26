import { afterEach, expect, test, vi } from "vitest";

import { offThread } from "../../src/vendors/thread.ts";
import { judging, serve } from "../../src/vendors/verdict.ts";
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

test("a call that throws in a browser's worker never gets the next call's verdict", async () => {
  const judge = judging((quote: unknown) => {
    if (quote === "forged") throw new RangeError("a library's own error");
    return quote;
  });
  vi.stubGlobal("onmessage", null);
  vi.stubGlobal(
    "Worker",
    class {
      declare onmessage: (event: { data: unknown }) => void;
      declare onerror: (event: Event) => void;
      constructor() {
        vi.stubGlobal("postMessage", (data: unknown) => this.onmessage({ data }));
        serve(judge);
      }
      postMessage(data: unknown) {
        setTimeout(() => {
          try {
            (onmessage as (event: unknown) => void)({ data });
          } catch {
            setTimeout(() => this.onerror(new Event("error"))); // HTML sets no order for the two.
          }
        });
      }
      terminate() {}
    },
  );
  const verify = offThread(
    () => Promise.resolve({ default: "" }),
    () => Promise.resolve({ default: judge }),
  );
  const [forged, genuine] = await Promise.allSettled([verify("forged"), verify("genuine")]);
  expect(forged.status).toBe("rejected");
  expect(genuine).toEqual({ status: "fulfilled", value: "genuine" });
});
