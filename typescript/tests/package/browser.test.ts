/** The example page and the built package, in Chromium. Screenshots go to .cache/screenshots. */

import { execSync } from "node:child_process";
import { cpSync, mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { type Browser, chromium, type Page } from "playwright-core";
import { afterEach, beforeAll, describe, expect, test } from "vitest";

import { serve } from "../../example/serve.mjs";
import { BASE, chat, refuse, Rig, ROOT } from "../support/sandbox.ts";

const rig = new Rig();
const SAID = "I am a stand-in, not a real model. You said: ";
/** Sends a prompt without the page's help, and so whatever its report said. */
const PROMPT = `(async () => {
  const { createFetch, failure } = await import("/underseal/index.js");
  const sealed = createFetch(await (await fetch("/service.toml")).text());
  const response = await sealed("${BASE}/v1/chat/completions", {
    method: "POST",
    body: '${JSON.stringify(chat())}',
  });
  sealed.close();
  return failure(response)?.message ?? (await response.json()).choices[0].message.content;
})()`;

let browser: Browser, origin: string;

beforeAll(async () => {
  const site = mkdtempSync(join(tmpdir(), "underseal-"));
  const server = await serve(() => rig.service, site, 0);
  origin = server.resolvedUrls!.local[0]!;
  cpSync(`${ROOT}typescript/dist`, join(site, "underseal"), { recursive: true });
  writeFileSync(join(site, "worker.js"), `postMessage(await ${PROMPT});`);
  const strict = `<meta http-equiv="Content-Security-Policy" content="script-src 'self'">`;
  writeFileSync(join(site, "strict.html"), strict);
  browser = await chromium.launch({
    executablePath: execSync("command -v chromium", { encoding: "utf8" }).trim(),
    args: ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
  });
  return async () => {
    await Promise.all([browser.close(), server.close()]);
    rmSync(site, { recursive: true });
  };
});

afterEach(() => Promise.all(browser.contexts().map((context) => context.close())));

/** Opens the example with an empty profile, and waits for its verdict. */
async function open(watch?: (page: Page) => void): Promise<Page> {
  const page = await browser.newPage({ viewport: { width: 1100, height: 800 } });
  page.setDefaultTimeout(60_000);
  watch?.(page);
  await page.goto(origin);
  await page.waitForSelector("#status[class]");
  return page;
}

async function send(page: Page, prompt: string): Promise<void> {
  await page.getByRole("textbox").fill(prompt);
  await page.getByRole("button", { name: "Send" }).click();
}

/** Returns what the conversation shows of the model, and of failures. */
async function ask(page: Page, prompt: string): Promise<string[]> {
  await send(page, prompt);
  await page.waitForSelector("fieldset:enabled");
  return page.locator(".assistant:not(:empty), #messages .failed").allTextContents();
}

const screenshot = (page: Page, name: string) =>
  page.screenshot({ path: `${ROOT}.cache/screenshots/chat-${name}.png`, fullPage: true });

describe("an honest service", () => {
  beforeAll(() => rig.up());
  afterEach(() => rig.prompts());

  test("the page shows ten checks, and an answer while the model still writes it", async () => {
    const [problems, hosts] = [[] as unknown[], new Set<string>()];
    const page = await open((page) => {
      page.on("console", (message) => problems.push(message.text()));
      page.on("pageerror", (error) => problems.push(error));
      page.on("request", (request) => hosts.add(new URL(request.url()).origin));
    });
    expect([await page.locator("dt.passed").count(), page.workers().length]).toEqual([10, 1]);
    await rig.call("set", "model", { delay: 0.2 });
    await send(page, "word ".repeat(1000));
    await page.waitForSelector(".assistant:not(:empty)");
    expect(await rig.call("active")).toBe(1);
    await rig.call("set", "model", { delay: 0 });
    await page.waitForSelector(".receipt");
    expect(await page.textContent(".assistant")).toBe(SAID + "word ".repeat(1000));
    expect([problems, hosts]).toEqual([[], new Set([new URL(origin).origin, rig.relay])]);
  });

  test("the model's text stays text", async () => {
    const [page, markup] = [await open(), "Où? <img src=x onerror=alert(1)> &amp; <b>bold</b>"];
    expect(await ask(page, markup)).toEqual([SAID + markup]);
    expect(await page.locator("#messages p *").count()).toBe(0);
    await screenshot(page, "answer");
    await page.setViewportSize({ width: 360, height: 700 });
    expect(await page.evaluate("document.documentElement.scrollWidth")).toBe(360);
  });

  test("the relay gets no cookie or referrer, and one preflight", async () => {
    const page = await open();
    await page.context().addCookies([{ name: "mark", value: "1", url: rig.relay }]);
    await ask(page, "Hello");
    const fields = rig.posts.flatMap((post) => post.rawHeaders).join("\n");
    expect(fields).not.toMatch(/^(cookie|referer)$/im);
    // One for a challenge's fields, and one for a prompt's.
    expect(rig.posts.filter((post) => post.method === "OPTIONS").length).toBeLessThanOrEqual(2);
  });

  test("it runs in a worker", async () => {
    const worker = `new Promise((resolve) => {
      new Worker("/worker.js", { type: "module" }).onmessage = ({ data }) => resolve(data);
    })`;
    expect(await (await open()).evaluate(worker)).toBe(`${SAID}Hello`);
  });

  test("it runs on a page whose policy forbids its worker", async () => {
    const page = await browser.newPage();
    await page.goto(`${origin}strict.html`);
    expect([await page.evaluate(PROMPT), page.workers()]).toEqual([`${SAID}Hello`, []]);
  });

  test("a relay that is full is waited for", async () => {
    const page = await open();
    const fields = await rig.call<object>("cors");
    const own = { "content-type": "application/problem+json", "proxy-status": "relay" };
    rig.once((post) => refuse(post, 503, { ...fields, ...own }, '{"code":"overloaded"}'));
    expect(await ask(page, "Hello")).toEqual([`${SAID}Hello`]);
  });

  // Chromium posts again, unseen, when a connection that it reused closes before any reply.
  test("a silent second POST of a prompt that was lost gives its answer", async () => {
    const page = await open();
    rig.once((post) => post.response.destroy());
    expect(await ask(page, "Hello")).toEqual([`${SAID}Hello`]);
    expect(rig.sealed.map((post) => post.body)).toEqual(Array(2).fill(rig.sealed[0]?.body));
    expect(await rig.prompts()).toHaveLength(1);
  });

  test("one of a prompt that had arrived gives one answer, under a new seal", async () => {
    const page = await open();
    rig.once((post) => post.forward(() => undefined));
    expect(await ask(page, "Hello")).toEqual([`${SAID}Hello`]);
    const same = rig.sealed.map((post) => post.body.equals(rig.sealed[0]!.body));
    expect(same).toEqual([true, true, false]);
  });
});

test("tabs share one wallet, and a token's prompt never runs twice", async () => {
  await rig.up({ platform: "snp", tokens: true });
  const page = await open();
  const paying = PROMPT.replace(".text())", `.text(), { apiKey: "${rig.apiKey}" })`);
  expect(await page.evaluate(paying)).toBe(`${SAID}Hello`);
  await page.reload(); // The example has no key, so its tokens come from IndexedDB.
  expect(await ask(page, "Hello")).toEqual([`${SAID}Hello`]);
  await rig.prompts();
  rig.once((post) => post.forward(() => undefined));
  expect((await ask(page, "Again")).at(-1)).toContain("the first copy may have run");
  expect((await rig.prompts()).length).toBeLessThanOrEqual(1);
});

test("a fork is noticed after a reload", async () => {
  await rig.up({ platform: "snp" });
  await rig.call("fork", 1);
  const page = await open();
  await rig.call("fork", 2);
  await page.reload();
  expect(await page.textContent("#status[class]")).toMatch(/forked.*IndexedDB/);
});

test("each fault is refused with nothing sent", { timeout: 600_000 }, async () => {
  for (const [fault, check] of Object.entries(await rig.call<Record<string, string>>("faults"))) {
    await rig.up({ fault });
    const page = await open();
    expect(await page.textContent("#status"), fault).toContain(`the ${check} check failed`);
    expect(await page.getByRole("textbox").isDisabled()).toBe(true);
    expect(await page.evaluate(PROMPT), fault).toContain(`the ${check} check failed`);
    expect([rig.sealed, await rig.prompts()], fault).toEqual([[], []]);
    if (fault === "swapped-key") await screenshot(page, "refusal");
    await page.close();
  }
});
