/** What a host did to a client must say little about it later, when the host watches it retry. */

import { afterEach, beforeAll, expect, test, vi } from "vitest";

import { Ahead } from "../../src/session/ahead.ts";
import { Relay } from "../../src/session/relay.ts";
import { storedAccount } from "../../src/state/credit.ts";
import { Records } from "../../src/state/store.ts";
import { parseService } from "../../src/verify/index.ts";
import { memoryStore, post, Rig } from "../support/sandbox.ts";

const rig = new Rig();
beforeAll(() => rig.up({ nodes: 3 }));
afterEach(() => vi.restoreAllMocks());

test("a reply's delay picks one of three waits", async () => {
  const [fetch, patience] = [rig.client(), vi.spyOn(Relay.prototype, "patience")];
  await fetch.verify();
  rig.once((post) => setTimeout(() => void post.forward(), 1300));
  for (let n = 0; n < 2; n++) await (await post(fetch)).text();
  const waits = new Set(patience.mock.results.map(({ value }) => value as number));
  expect([...waits].filter((wait) => ![3, 6, 12].includes(wait))).toEqual([]);
  expect(waits.size).toBeGreaterThan(1);
});

test("a pause that is over does not show in the challenges", async () => {
  vi.spyOn(Ahead.prototype, "used").mockReturnValue();
  const store = memoryStore();
  const service = `min_nodes = 1\n${rig.service.replace(/^min_nodes.*/m, "")}`;
  await rig.client({ store }, service).verify(); // Stores the roster.
  const account = storedAccount(new Records(store, parseService(service).log), "stand-in");
  await account((credit) => ({ ...credit, pause: 10, since: Math.floor(Date.now() / 1000) - 60 }));
  rig.posts = [];
  expect(await (await post(rig.client({ store }, service))).text()).toContain("You said");
  expect(rig.posts.filter((post) => !post.sealed)).toHaveLength(1);
});
