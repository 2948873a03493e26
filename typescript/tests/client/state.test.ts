/** What clients that share a store hold a service to, and their shared wallet. */

import { describe, expect, test, vi } from "vitest";

import { failure, type SealedFetch, TokenError } from "../../src/node.ts";
import { Challenger } from "../../src/session/challenge.ts";
import { chat, memoryStore, post, refuse, Rig } from "../support/sandbox.ts";

const rig = new Rig();
const SNP = { platform: "snp" };

async function failedCheck(fetch: SealedFetch) {
  const error = failure(await post(fetch));
  expect(await rig.prompts()).toEqual([]);
  return error?.message;
}

test("a revocation that one client saw beats another's cached and stapled evidence", async () => {
  await rig.up({ ...SNP, nodes: 2 });
  const store = memoryStore();
  const [one, other] = [rig.client({ store }), rig.client({ store })];
  await one.verify();
  await rig.call("revoke", "node-1");
  await other.report();
  await rig.call("stop", "node-1");
  expect(await failedCheck(one)).toContain("the release check failed");
});

test("a fork is refused and kept as proof", async () => {
  await rig.up(SNP);
  const store = memoryStore();
  await rig.call("fork", 1);
  await rig.client({ store }).verify();
  await rig.call("fork", 2);
  expect(await failedCheck(rig.client({ store }))).toMatch(/consistency.*forked.*proof is kept/);
  expect([...store.records.keys()].join()).toContain("fork");
});

test("a client far behind fetches a tile and a large roster, under the attested key", async () => {
  await rig.up(SNP);
  const fetch = rig.client();
  await fetch.verify();
  await rig.call("grow", 256, 200);
  const others = (node: string) => node.startsWith("n") && node !== "node-1";
  rig.meddle = (post) => others(post.node) && refuse(post, 502);
  const { nodes } = await fetch.report();
  expect([nodes.length, nodes.filter((node) => node.ok).length]).toEqual([201, 1]);
  expect(rig.sealed).toHaveLength(2);
});

test("a stored roster does not decide the draws once a newer one is seen", async () => {
  await rig.up({ ...SNP, nodes: 3 });
  const store = memoryStore();
  await rig.call("list_only", ["node-1"]);
  await post(rig.client({ store }));
  await rig.call("list_only", ["node-1", "node-2", "node-3"]);
  const fetch = rig.client({ store });
  await Promise.all(Array.from({ length: 30 }, () => post(fetch)));
  expect(new Set(rig.sealed.map(({ node }) => node)).size).toBeGreaterThan(1);
});

test("a revocation that is stored during a challenge stops its prompt", async () => {
  await rig.up(SNP);
  const store = memoryStore();
  const verify = Reflect.get(Challenger.prototype, "verify");
  const spy = vi.spyOn(Challenger.prototype, "verify");
  spy.mockImplementationOnce(async function (this: Challenger, ...given) {
    const node = await verify.apply(this, given);
    await rig.call("revoke", "node-1");
    expect((await rig.client({ store }).report()).ok).toBe(false);
    return node;
  });
  try {
    expect(await failedCheck(rig.client({ store }))).toMatch(/release check/);
    expect(rig.sealed).toHaveLength(0);
  } finally {
    spy.mockRestore();
  }
});

test("twins stay refused after a restart", async () => {
  await rig.up({ ...SNP, fault: "twin-node" });
  const store = memoryStore();
  await expect(rig.client({ store }).verify()).rejects.toThrow("gateways at once");
  expect(await failedCheck(rig.client({ store }))).toMatch(/key check.*proof is kept/);
});

describe("tokens", () => {
  test("clients that share a wallet fetch one batch, and spend each token once", async () => {
    await rig.up({ ...SNP, tokens: true });
    const store = memoryStore();
    const clients = [rig.client({ store }), rig.client({ store }), rig.client({ store })];
    const responses = await Promise.all(
      [...clients, ...clients, ...clients].map((each) => post(each)),
    );
    expect(responses.map((response) => response.status)).toEqual(Array(9).fill(200));
    // One that the table refuses spends none.
    expect((await post(clients[0]!, chat("Hello", { temperature: "hot" }))).status).toBe(400);
    const stored = [...store.records].find(([name]) => name.endsWith("wallet"))![1];
    const wallet = JSON.parse(stored.split("\n")[0]!) as {
      purses: { tokens: string; resting: [] }[];
    };
    const left = wallet.purses.map(({ tokens, resting }) => [atob(tokens).length / 354, resting]);
    expect(left).toEqual([[128 - 9, []]]);
  });

  test("an empty wallet is filled before any prompt, and then needs no key", async () => {
    const store = memoryStore();
    rig.client({ store });
    await vi.waitUntil(() => [...store.records.values()].join().includes('"until"'), 60_000);
    expect((await post(rig.client({ store, apiKey: "" }))).status).toBe(200);
  });

  test.each([
    ["", "needs an API key"],
    ["wrong", "does not accept this API key"],
    ["a\nb", "holds a character"],
  ])("the API key %j sends no prompt", async (apiKey, message) => {
    const error = failure(await post(rig.client({ apiKey, trustIssuer: true })));
    expect([error instanceof TokenError, rig.sealed]).toEqual([true, []]);
    expect(error?.message).toContain(message);
  });
});
