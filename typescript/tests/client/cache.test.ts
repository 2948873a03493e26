/** A cache for one conversation. vLLM's salt shows which requests could share one. */

import { beforeAll, beforeEach, expect, test, vi } from "vitest";

import { utf8 } from "../../src/formats/bytes.ts";
import { IDLE } from "../../src/generated/cache.ts";
import { CEILING, UNIT } from "../../src/generated/choice.ts";
import type { Model } from "../../src/generated/records.ts";
import { type Call, parse } from "../../src/minimal/index.ts";
import { receipt, type SealedFetch } from "../../src/node.ts";
import { Leases } from "../../src/session/leases.ts";
import type { VerifiedNode } from "../../src/verify/index.ts";
import { chat, memoryStore, post, refuse, Rig } from "../support/sandbox.ts";

const rig = new Rig();
beforeAll(() => rig.up({ nodes: 3, server: "vllm" }));
// A busy machine must not run out of time to end its leases.
vi.mock("../../src/generated/cache.ts", async (real) => ({
  ...(await real<object>()),
  CLOSING: 60,
}));
const closing = vi.spyOn(Leases.prototype, "close");
const closed = () => Promise.all(closing.mock.results.map(({ value }) => value as Promise<void>));
beforeEach(async () => {
  await closed();
  await rig.prompts();
  rig.posts = [];
});

function said(...texts: unknown[]) {
  const messages = texts.map((content, at) => ({ role: at % 2 ? "assistant" : "user", content }));
  return chat("", { messages });
}

function turn(number: number, more: object = {}) {
  const later = Array.from({ length: number - 1 }, () => ["yes", "go on"]);
  return { ...said("hello", ...later.flat()), ...more };
}

async function ask(fetch: SealedFetch, ...requests: object[]) {
  const receipts = [];
  for (const request of requests) {
    const response = await post(fetch, request);
    expect([response.status, await response.text()]).toEqual([200, expect.any(String)]);
    receipts.push(receipt(response)!);
  }
  return receipts;
}

/** Numbers each prompt's cache, in order of first use. */
async function caches() {
  const salts = (await rig.prompts()).map(({ body }) => /"cache_salt":"(\w+)"/.exec(body)![1]);
  return salts.map((salt) => [...new Set(salts)].indexOf(salt));
}

const nodesOf = (receipts: { node: string }[]) => new Set(receipts.map(({ node }) => node));
const turns = (from: number, to: number) =>
  Array.from({ length: to - from + 1 }, (_, at) => turn(from + at));

test("it is off unless the app asks", async () => {
  const fetch = rig.client();
  const [first] = await ask(fetch, ...turns(1, 3));
  expect([first?.cache, (await fetch.report()).cache]).toEqual([false, false]);
  expect(await caches()).toEqual([0, 1, 2]);
});

test("a conversation keeps one node and one cache", async () => {
  const fetch = rig.client({ cache: true });
  const marked = [{ type: "text", text: "hello", cache_control: { type: "ephemeral" } }];
  const receipts = await ask(fetch, said(marked), ...turns(2, 8));
  expect([nodesOf(receipts).size, receipts.every(({ cache }) => cache)]).toEqual([1, true]);
  expect(await caches()).toEqual(Array(8).fill(0));
  expect((await fetch.report()).cache).toBe(true);
});

test("a shared opening, a guess or another caller gets another cache", async () => {
  const secret = ["hello", "yes", "my pin is 1234"];
  const [guess, next] = [said("hello", "yes", "my pin is 1"), said(...secret, "yes", "more")];
  const others = [{ user: "b" }, { metadata: { user_id: "b" } }].map((by) => ({ ...next, ...by }));
  await ask(rig.client({ cache: true }), turn(1), said(...secret), guess, ...others, next);
  expect(await caches()).toEqual([0, 0, 1, 2, 3, 0]);
});

test("an idle lease ends", () => {
  const [leases, clock] = [new Leases(), vi.spyOn(Date, "now")];
  const model = { server: "vllm", abilities: ["cache"] } as unknown as Model;
  const held = [0, IDLE - 1, 2 * IDLE - 2, 3 * IDLE].map((seconds, at) => {
    clock.mockReturnValue(1000 * seconds);
    const call = parse("POST", "/v1/chat/completions", [], utf8(JSON.stringify(turn(at + 1))));
    const lease = leases.turn(call as Call)!;
    lease.answered({ name: "a" } as VerifiedNode, model);
    return lease.node;
  });
  clock.mockRestore();
  expect(held).toEqual([undefined, "a", "a", undefined]);
});

test("a lease moves when its node fails, and its later turns earn nothing", async () => {
  const store = memoryStore();
  const fetch = rig.client({ cache: true, store }, rig.service.replace(/^min_nodes = .*/m, ""));
  const [first] = await ask(fetch, turn(1));
  rig.meddle = (each) => each.node === first?.node && refuse(each, 502);
  expect(nodesOf(await ask(fetch, ...turns(2, 6))).size).toBe(1);
  expect(await caches()).toEqual([0, 1, 1, 1, 1, 1]);
  const balances = [...store.records.values()].map((text) => /"balance": ?(\d+)/.exec(text)?.[1]);
  expect(balances.filter(Boolean)).toEqual([String(CEILING - 0.5 * UNIT)]); // It had saved 1.
});

test("rewording a turn that the relay failed wins it no new draw", async () => {
  const fetch = rig.client({ cache: true });
  await ask(fetch, turn(1));
  rig.meddle = (each) => each.sealed && refuse(each, 429, { "retry-after": "9999" });
  for (let count = 0; count < 12; count++) {
    expect((await post(fetch, said("hello", "yes", `${count}`))).status).toBe(424);
  }
  expect(nodesOf(rig.sealed).size).toBe(1);
});

test("no party can tell its turns, or their end, from Python's", async () => {
  const seen = async () => {
    await closed();
    const opened = await rig.call<string[]>("all_opened");
    const handles = new Set(opened.map((text) => /underseal-cache@@([0-9a-f]{64})/.exec(text)![1]));
    const relay = rig.sealed.map(({ rawHeaders, body }) => [rawHeaders, body.length]);
    const gateway = opened.map((text) => text.replace([...handles][0]!, "the handle"));
    rig.posts = [];
    return { relay, gateway, handles: handles.size, caches: await caches() };
  };
  await rig.call("all_opened");
  await rig.call("converse", rig.relay, turns(1, 2));
  const python = await seen();
  const fetch = rig.client({ cache: true });
  await ask(fetch, ...turns(1, 2));
  fetch.close();
  expect(await seen()).toEqual(python);
  expect([python.handles, python.gateway[2]]).toEqual([1, expect.stringContaining("DELETE")]);
});
