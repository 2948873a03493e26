import { execFile } from "node:child_process";
import { mkdtempSync, readdirSync, rmSync, statSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { promisify } from "node:util";
import { buildSync } from "esbuild";
import { afterAll, expect, test } from "vitest";

import { FULL } from "../../src/choice/credit.ts";
import { Credit } from "../../src/generated/records.ts";
import { fileStore } from "../../src/state/file-store.ts";
import { Stored } from "../../src/state/store.ts";

const folder = mkdtempSync(join(tmpdir(), "underseal-"));
afterAll(() => rmSync(folder, { recursive: true }));

test("processes that race for one record never take the same value", async () => {
  const contents = `
    import { fileStore } from "../../src/state/file-store.ts";
    const store = fileStore(process.argv[2]);
    for (let taken = 0; taken < 40; ) {
      const known = await store.get("counter");
      if (await store.swap("counter", known, String(Number(known ?? 0) + 1))) console.log(known ?? "0"), taken++;
    }`;
  const outfile = join(folder, "racer.mjs");
  const stdin = { contents, resolveDir: import.meta.dirname };
  buildSync({ stdin, outfile, bundle: true, platform: "node", format: "esm" });
  const race = () => promisify(execFile)(process.execPath, [outfile, join(folder, "race")]);
  const outputs = await Promise.all([race(), race(), race(), race()]);
  const taken = outputs.flatMap(({ stdout }) => stdout.trim().split("\n").map(Number));
  expect(taken.sort((a, b) => a - b)).toEqual([...Array(160).keys()]);
  expect(readdirSync(join(folder, "race"), { recursive: true })).toHaveLength(3);
});

test("a record is private, and what a crash leaves behind neither counts nor stays", async () => {
  const store = fileStore(folder);
  await store.swap("a", undefined, "one");
  writeFileSync(join(folder, "a", "1-crashed.json"), "lost");
  expect(await fileStore(folder).get("a")).toBe("one");
  expect([await store.swap("a", "other", "two"), await store.swap("a", "one", "two")]).toEqual([
    false,
    true,
  ]);
  const modes = readdirSync(join(folder, "a")).map(
    (file) => statSync(join(folder, "a", file)).mode,
  );
  expect(modes.map((mode) => mode & 0o777)).toEqual([0o600, 0o600]);
});

test("damage is reported with the place and what to do, and nothing is overwritten", async () => {
  const store = fileStore(folder);
  const open = () => new Stored(store, "credit", Credit, "Delete it.");
  await open().change(() => FULL);
  const good = (await store.get("credit"))!;
  await store.swap("credit", good, good.replace("18000", "17000"));
  await expect(open().change(() => FULL)).rejects.toThrow(/credit is damaged.*checksum.*Delete it/);
  expect(await store.get("credit")).toContain("17000");
});

test("a folder that cannot be used is named", async () => {
  writeFileSync(join(folder, "file"), "");
  const stored = new Stored(fileStore(join(folder, "file")), "credit", Credit, "");
  await expect(stored.change(() => FULL)).rejects.toThrow(/cannot read .*file.credit: ENOTDIR/);
});
