/** The packed package, installed outside the checkout. */

import { execFile } from "node:child_process";
import { cpSync, mkdtempSync, readdirSync, readFileSync } from "node:fs";
import { rmSync, symlinkSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { promisify } from "node:util";
import { afterAll, beforeAll, expect, test } from "vitest";

import { Rig, ROOT } from "../support/sandbox.ts";

const rig = new Rig();
const [PACKAGE, app] = [`${ROOT}typescript`, mkdtempSync(join(tmpdir(), "underseal-"))];
const SAID = "I am a stand-in, not a real model. You said: Hello";

async function run(command: string, ...words: string[]): Promise<string> {
  const env = {
    ...process.env,
    UNDERSEAL_STATE_DIR: join(app, "state"),
    UNDERSEAL_API_KEY: rig.apiKey,
  };
  return (await promisify(execFile)(command, words, { cwd: app, env })).stdout;
}

beforeAll(async () => {
  writeFileSync(join(app, "package.json"), '{ "type": "module" }');
  const tarball = await run("npm", "pack", "--silent", "--ignore-scripts", PACKAGE);
  await run("npm", "install", "--offline", "--no-audit", `./${tarball.trim()}`);
  for (const name of ["openai", "whatwg-fetch"]) {
    symlinkSync(`${PACKAGE}/node_modules/${name}`, join(app, "node_modules", name));
  }
  cpSync(`${PACKAGE}/example/script.mjs`, join(app, "script.mjs"));
  cpSync(`${PACKAGE}/tests/package/phone.mjs`, join(app, "phone.mjs"));
  await rig.up({ tokens: true });
  writeFileSync(join(app, "service.toml"), rig.service);
});
afterAll(() => rmSync(app, { recursive: true }));

test("the example script gets a verified answer, keeps its state in files, and exits", async () => {
  const printed = await run("node", "script.mjs", "service.toml");
  expect(printed).toBe(`${SAID}\nVerified: node-1 runs release sandbox.\n`);
  const kinds = readdirSync(join(app, "state/node")).map((name) => name.split(".")[1]);
  expect(kinds.sort()).toEqual(["log", "wallet"]);
});

test("it answers with no WebCrypto, no workers and React Native's Response", async () => {
  const [answer, ...refusals] = (await run("node", "phone.mjs", "service.toml")).trim().split("\n");
  expect(answer).toBe(SAID);
  expect(refusals.join()).toMatch(/pass the option `store`.*expo\/fetch.*rests on Math.random/);
});

test.each(["nodenext", "preserve"])(
  "its types stand alone, with the module setting %s",
  async (module) => {
    const source = `import { createFetch, failure, receipt } from "underseal";
    const sealed: typeof fetch = createFetch("", { hold: true });
    const response = await sealed("");
    export const said: string | undefined = receipt(response)?.node ?? failure(response)?.message;
    // @ts-expect-error
    createFetch("", { skipChecks: true });`;
    writeFileSync(join(app, "typed.ts"), source);
    const flags = ["--strict", "--noEmit", "--skipDefaultLibCheck", "--module", module];
    expect(await run(`${PACKAGE}/node_modules/.bin/tsc`, ...flags, "typed.ts")).toBe("");
  },
);

test("the lock file names no registry, and pins each package's bytes", () => {
  const lock = readFileSync(`${PACKAGE}/package-lock.json`, "utf8");
  const { packages } = JSON.parse(lock) as { packages: Record<string, object> };
  const loose = Object.entries(packages).filter(
    ([, each]) => "resolved" in each || !("integrity" in each),
  );
  expect(loose.map(([path]) => path)).toEqual([""]);
});
