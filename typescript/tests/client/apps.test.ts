/** What an app sees, through the SDKs with their default settings. */

import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import Anthropic from "@anthropic-ai/sdk";
import { generateText, streamText } from "ai";
import OpenAI, { toFile } from "openai";
import { beforeAll, describe, expect, test, vi } from "vitest";

import type { Release } from "../../src/generated/records.ts";
import { failure, type Options, receipt, type SealedFetch, Timeout } from "../../src/node.ts";
import { Challenger } from "../../src/session/challenge.ts";
import { warningsOf } from "../../src/session/report.ts";
import { BASE, chat, post, refuse, Rig } from "../support/sandbox.ts";

const rig = new Rig();
const SAID = "I am a stand-in, not a real model. You said: Hello";
const settings = (fetch: SealedFetch) => ({ fetch, apiKey: "sk-secret", baseURL: `${BASE}/v1` });
const openai = (fetch = rig.client()) => new OpenAI(settings(fetch));
const anthropic = (fetch = rig.client()) => new Anthropic({ ...settings(fetch), baseURL: BASE });
const vercel = (fetch = rig.client()) =>
  createOpenAICompatible({ ...settings(fetch), name: "underseal" })("stand-in");
const ASK: [string, (fetch: SealedFetch) => Promise<unknown>][] = [
  ["openai", (fetch) => openai(fetch).chat.completions.create(chat())],
  ["anthropic", (fetch) => anthropic(fetch).messages.create({ ...chat(), max_tokens: 9 })],
  ["ai", (fetch) => generateText({ model: vercel(fetch), prompt: "Hello" })],
];

beforeAll(() => rig.up());

test("OpenAI's SDK chats, streams, lists, embeds and uploads", async () => {
  const client = openai();
  const { data, response } = await client.chat.completions.create(chat()).withResponse();
  expect(data.choices[0]?.message.content).toBe(SAID);
  expect(receipt(response)).toMatchObject({ node: "node-1", model: "stand-in", simulated: true });
  expect(JSON.parse(response.headers.get("underseal-receipt")!)).toEqual(receipt(response));
  expect(await client.chat.completions.stream(chat()).finalContent()).toBe(SAID);
  expect((await client.models.list()).data.map((model) => model.id)).toEqual(["stand-in"]);
  const asked = { model: "stand-in", input: "Hello", encoding_format: "float" } as const;
  expect((await client.embeddings.create(asked)).data[0]?.embedding[0]).toBeTypeOf("number");
  const file = await toFile(Buffer.from("sound"), "private name.wav");
  expect(await client.audio.transcriptions.create({ model: "stand-in", file })).toHaveProperty(
    "text",
  );
  expect(JSON.stringify(await rig.prompts())).not.toMatch(/sk-secret|stainless|private name/i);
});

test("evidence that is about to expire serves all who waited", async () => {
  const verify = Reflect.get(Challenger.prototype, "verify");
  const spy = vi.spyOn(Challenger.prototype, "verify");
  spy.mockImplementation(async function (this: Challenger, ...given) {
    return Object.assign(await verify.apply(this, given), { expires: Date.now() / 1000 + 5 });
  });
  try {
    const client = openai();
    await Promise.all(Array.from({ length: 20 }, () => client.chat.completions.create(chat())));
    expect(spy.mock.calls.length).toBeLessThan(10);
  } finally {
    spy.mockRestore();
  }
});

test("a response goes on from the one before it", async () => {
  const client = openai();
  const first = await client.responses.stream({ model: "stand-in", input: "One" }).finalResponse();
  await client.responses.create({
    model: "stand-in",
    input: "Two",
    previous_response_id: first.id,
  });
  expect((await rig.prompts()).at(-1)?.body).toMatch(/One.*Two/);
});

test("Anthropic's SDK and the AI SDK stream", async () => {
  expect(
    await anthropic()
      .messages.stream({ ...chat(), max_tokens: 99 })
      .finalText(),
  ).toBe(SAID);
  expect(await streamText({ model: vercel(), prompt: "Hello" }).text).toBe(SAID);
});

test("no server can forge a receipt", async () => {
  const response = await post(rig.client());
  expect(receipt(new Response("", { headers: response.headers }))).toBeUndefined();
});

test("verify names all ten checks", async () => {
  const report = await rig.client().verify();
  expect(report).toMatchObject({ ok: true, simulated: true });
  expect(report.nodes[0]?.checks.filter((check) => check.ok)).toHaveLength(10);
});

test("a report warns of a release that will soon expire", () => {
  const after = (days: number) => warningsOf({ name: "r", expires: days * 86400 } as Release, 0);
  expect([after(15), after(3)]).toEqual([
    [],
    ["release r expires in 3 days, at 1970-01-04T00:00:00Z"],
  ]);
});

test("another base URL is refused with nothing sent", async () => {
  const client = new OpenAI({ ...settings(rig.client()), baseURL: `${rig.relay}/v1` });
  await expect(client.chat.completions.create(chat())).rejects.toThrow("set the base URL");
  expect(rig.posts).toEqual([]);
});

test.each([
  [{ trustOperator: "false" }, "trustOperator must be true or false"],
  [{ skipChecks: true }, "there is no option skipChecks"],
  [{ timeout: NaN }, "timeout must be"],
  [{ store: new Map() }, "store must be"],
])("the options %j are refused", (options, message) => {
  expect(() => rig.client(options as Options)).toThrow(message);
});

describe("with a slow model", () => {
  beforeAll(async () => {
    await rig.call("set", "model", { delay: 0.3 });
    return () => rig.call("set", "model", { delay: 0 });
  });
  const long = chat("word ".repeat(200), { stream: true });
  const stopped = () => vi.waitUntil(async () => !(await rig.call("active")), 20_000);

  test("an abort ends the stream with its reason, and stops the model", async () => {
    const controller = new AbortController();
    const reader = (await post(rig.client(), long, controller.signal)).body!.getReader();
    await reader.read();
    const reading = reader.read();
    controller.abort(new Error("enough"));
    await expect(reading.then(() => reader.read())).rejects.toThrow("enough");
    await stopped();
  });

  test("cancelling the body stops the model", async () => {
    await (await post(rig.client(), long)).body!.cancel();
    await stopped();
  });

  test("filler does not put off the timeout", async () => {
    const fetch = rig.client({ timeout: 3000 });
    expect(failure(await post(fetch, { ...long, stream: false }))).toBeInstanceOf(Timeout);
    await stopped();
  });
});

describe.each(ASK)("%s", (_, ask) => {
  test("does not send again a prompt that may have run", async () => {
    const fetch = rig.client();
    rig.meddle = (post) => post.sealed && refuse(post, 502);
    await expect(ask(fetch)).rejects.toThrow("the relay answered 502 for node node-1");
    expect(rig.sealed).toHaveLength(1);
  });
});

describe("a node that fails a check", () => {
  beforeAll(() => rig.up({ fault: "swapped-key" }));

  test.each(ASK)("is named by %s after one challenge", async (name, ask) => {
    const error = await ask(rig.client()).catch((error: unknown) => error);
    expect(String(error)).toContain("the key check failed");
    if (name !== "ai") expect(failure(error)).toMatchObject({ check: "key" });
    expect(rig.posts.map((post) => post.sealed)).toEqual([false]);
  });
});
