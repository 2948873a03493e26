/** A relay that fails, lies or steers. */

import { createServer } from "node:net";
import { beforeAll, describe, expect, test } from "vitest";

import { HUNG } from "../../src/generated/session.ts";
import { DecryptionError, failure, receipt, RelayError, type SealedFetch } from "../../src/node.ts";
import { BASE, chat, memoryStore, post, type Post, refuse, Rig } from "../support/sandbox.ts";

const rig = new Rig();
const nodesOf = (posts: Post[]) => new Set(posts.map((post) => post.node));

function creditIn(store: ReturnType<typeof memoryStore>): number {
  const stored = [...store.records].find(([name]) => name.includes("credit"))?.[1];
  return Number(/"balance":(\d+)/.exec(stored ?? "")?.[1] ?? 18000);
}

async function answered(fetch: SealedFetch, content = "Hello"): Promise<string> {
  const response = await post(fetch, chat(content));
  expect(await response.text()).toContain(`You said: ${content}`);
  return receipt(response)!.node;
}

/** Sends a byte now and then. Zeros make a nonce, and then begin a final chunk. */
function drip({ response }: Post): void {
  response.writeHead(200, { "content-type": "message/ohttp-chunked-res" });
  const timer = setInterval(() => response.write(Buffer.alloc(1)), 200);
  response.on("close", () => clearInterval(timer));
}

describe("with one node", () => {
  beforeAll(() => rig.up());

  test("the next relay of the list is used", async () => {
    const gone = createServer().listen(0, "127.0.0.1");
    await new Promise((resolve) => gone.once("listening", resolve));
    const list = [`http://127.0.0.1:${(gone.address() as { port: number }).port}`, rig.relay];
    gone.close();
    await answered(
      rig.client({}, rig.service.replace(/^relay = .*/m, `relay = ${JSON.stringify(list)}`)),
    );
  });

  test("a restart with new keys is not noticed by the app", async () => {
    const fetch = rig.client();
    await answered(fetch);
    await rig.call("stop", "node-1");
    await rig.call("start", "node-1");
    await answered(fetch);
  });

  test("a clear answer is never shown", async () => {
    rig.once((post) => refuse(post, 200, { "content-type": "application/json" }, '"forged"'));
    const response = await post(rig.client());
    expect(failure(response)).toBeInstanceOf(RelayError);
    expect(await response.text()).not.toContain("forged");
  });

  test("a changed final chunk fails the stream, which never says that it is done", async () => {
    rig.once((post) => {
      const end = post.response.end.bind(post.response) as (data: string) => void;
      Object.assign(post.response, { end: () => end("x") });
      return post.forward();
    });
    const reader = (await post(rig.client(), chat("Hello", { stream: true }))).body!.getReader();
    let seen = "";
    const read = async () => {
      for (;;) seen += Buffer.from((await reader.read()).value!).toString();
    };
    await expect(read()).rejects.toThrow(DecryptionError);
    expect([seen.includes("Hello"), seen.includes("[DONE]")]).toEqual([true, false]);
  });

  test("an app that leaves after the model's end does not show the relay when that was", async () => {
    rig.once((post) => {
      const end = post.response.end.bind(post.response);
      Object.assign(post.response, { end: () => setTimeout(end, 300) });
      return post.forward();
    });
    const reader = (await post(rig.client(), chat("Hello", { stream: true }))).body!.getReader();
    while (!Buffer.from((await reader.read()).value!).includes('"stop"'));
    const { response } = rig.sealed[0]!;
    await reader.cancel();
    if (!response.closed) await new Promise((resolve) => response.on("close", resolve));
    expect(response.writableFinished).toBe(true);
  });
});

describe("with a model that takes its time", () => {
  beforeAll(() => rig.up({ nodes: 2, delay: 0.1 }));

  test("a held answer has time to cross a slow link", async () => {
    rig.once((post) => {
      const pieces: Buffer[] = [];
      const finish = post.response.end.bind(post.response);
      const end = () => {
        const body = Buffer.concat(pieces);
        post.response.write(body.subarray(0, 200)); // The first frame.
        // TLS gives no byte of a record before its last.
        setTimeout(() => finish(body.subarray(200)), 1000 * (HUNG + 1));
      };
      Object.assign(post.response, { end });
      return post.forward((piece) => (pieces.push(piece), Buffer.alloc(0)));
    });
    await answered(rig.client());
    expect(rig.sealed).toHaveLength(1);
  });
});

describe("with six nodes", () => {
  beforeAll(() => rig.up({ nodes: 6, own_models: true, platform: "snp" }));

  test("prompts spread over the fleet, at no cost", async () => {
    const store = memoryStore();
    const fetch = rig.client({ store });
    const nodes = await Promise.all(Array.from({ length: 40 }, () => answered(fetch)));
    expect(new Set(nodes).size).toBeGreaterThan(3);
    expect(creditIn(store)).toBe(18000);
  });

  test.each([
    ["a clear error", (post: Post) => refuse(post, 502)],
    ["silence", () => undefined],
    ["a drip of bytes", drip],
  ])("after %s another node answers", async (_, meddle) => {
    rig.once(meddle);
    expect(await answered(rig.client())).not.toBe(rig.sealed[0]?.node);
  });

  test("a node that drips does not hold up a report", async () => {
    rig.once(drip);
    const { nodes } = await rig.client().verify();
    expect(nodes.filter((node) => node.ok)).toHaveLength(5);
  });

  test("a busy relay gets the same bytes again, for the same node", async () => {
    rig.once((post) => refuse(post, 429, { "retry-after": "0" }));
    await answered(rig.client());
    expect(rig.sealed.map(({ node, body }) => [node, body])).toEqual(
      Array(2).fill([rig.sealed[0]?.node, rig.sealed[0]?.body]),
    );
  });

  test("an app that sends again after the relay failed keeps its draw", async () => {
    const fetch = rig.client();
    rig.meddle = (post) => post.sealed && refuse(post, 429, { "retry-after": "999" });
    for (let n = 0; n < 8; n++) expect(failure(await post(fetch))).toMatchObject({ status: 429 });
    expect([rig.sealed.length, nodesOf(rig.sealed).size]).toEqual([8, 1]);
  });

  test("so do equal prompts side by side", async () => {
    const fetch = rig.client();
    await fetch.verify();
    rig.posts = [];
    rig.meddle = (post) => post.sealed && refuse(post, 415);
    for (let n = 0; n < 12; n++) await Promise.all([post(fetch), post(fetch)]);
    expect(nodesOf(rig.sealed).size).toBeLessThanOrEqual(2);
  });

  test("so does an SDK that gives up early and tries again", async () => {
    const fetch = rig.client();
    await fetch.verify();
    for (let n = 0; n < 8; n++) {
      const controller = new AbortController();
      rig.once(() => controller.abort());
      await expect(post(fetch, chat(), controller.signal)).rejects.toThrow("aborted");
    }
    expect([rig.sealed.length, nodesOf(rig.sealed).size]).toEqual([8, 1]);
  });

  test("a call that ends while frames flow keeps no draw", async () => {
    const fetch = rig.client();
    await fetch.verify();
    rig.posts = [];
    const slow = async (delay: number) => {
      for (let n = 1; n <= 6; n++) await rig.call("set", `model-${n}`, { delay });
    };
    await slow(5);
    for (let n = 0; n < 8; n++) {
      const controller = new AbortController();
      const leave = () => setTimeout(() => controller.abort(), 100);
      rig.once((post) => post.forward((piece) => (leave(), piece)));
      await expect(post(fetch, chat(), controller.signal)).rejects.toThrow("aborted");
    }
    await slow(0);
    expect(nodesOf(rig.sealed).size).toBeGreaterThan(1);
  });

  test("a prompt that is sent again earns no more", async () => {
    const store = memoryStore();
    const service = `min_nodes = 1\n${rig.service.replace(/^min_nodes.*/m, "")}`;
    rig.meddle = (post) => post.sealed && refuse(post, 502);
    await post(rig.client({ store }, service));
    const [before, fetch] = [creditIn(store), rig.client({ store }, service)];
    rig.once((post) => refuse(post, 415));
    const from = rig.posts.length;
    expect(failure(await post(fetch))).toMatchObject({ status: 415 });
    // Nor does a new client show, by challenging more nodes, that its credit is low.
    const posts = rig.posts.slice(from);
    expect([before < 9000, posts.findIndex(({ sealed }) => sealed)]).toEqual([true, 1]);
    await answered(fetch);
    await expect.poll(() => creditIn(store)).toBe(before + 3000 - 1000);
  });

  test("another upload of the same size gets its own draw", async () => {
    const fetch = rig.client();
    rig.meddle = (post) => post.sealed && refuse(post, 415);
    for (let n = 0; n < 24; n++) {
      const body = new FormData();
      body.set("model", "stand-in");
      body.set("file", new Blob([Uint8Array.of(n >> 1)]), "a.wav");
      await fetch(`${BASE}/v1/audio/transcriptions`, { method: "POST", body });
    }
    const [first, again] = [0, 1].map((odd) => rig.sealed.filter((_, n) => n % 2 === odd));
    expect(again!.map(({ node }) => node)).toEqual(first!.map(({ node }) => node));
    expect(nodesOf(first!).size).toBeGreaterThan(1);
  });

  test("a host that cuts its answers is set aside", async () => {
    const fetch = rig.client();
    let cut = "";
    rig.once((post) => {
      cut = post.node;
      let held: Buffer = Buffer.alloc(0);
      return post.forward((piece) => {
        const all = Buffer.concat([held, piece]);
        held = all.subarray(-17);
        return all.subarray(0, -17);
      });
    });
    await expect((await post(fetch, chat("Hello", { stream: true }))).text()).rejects.toThrow();
    const nodes = await Promise.all(Array.from({ length: 40 }, () => answered(fetch)));
    expect(nodes).not.toContain(cut);
  });

  test("a request that the table refuses is held against nobody", async () => {
    const store = memoryStore();
    const fetch = rig.client({ store });
    expect((await post(fetch, chat("Hello", { temperature: "hot" }))).status).toBe(400);
    expect(creditIn(store)).toBe(18000);
  });

  test("an error that nobody foresaw is paid for", async () => {
    const store = memoryStore();
    let broken = false;
    const faulty = async (url: string, init: RequestInit) => {
      const response = await fetch(url, init);
      return broken ? Object.defineProperty(response, "headers", { value: null }) : response;
    };
    const client = rig.client({ store, fetch: faulty });
    await client.verify();
    broken = true;
    await expect(post(client)).rejects.toThrow(TypeError);
    expect(creditIn(store)).toBeLessThan(18000);
  });

  test("steering runs out of credit, and a restart brings none", async () => {
    const store = memoryStore();
    let [fetch, error] = [rig.client({ store }), ""];
    rig.meddle = (post) => post.sealed && post.node !== "node-1" && refuse(post, 502);
    for (let n = 0; n < 60 && !error; n++) {
      const response = await post(fetch, chat(`prompt ${n}`));
      await response.text();
      error = failure(response)?.message ?? "";
    }
    expect(error).toContain("the relay could be steering");
    const left = creditIn(store);
    fetch = rig.client({ store });
    rig.meddle = (post) => post.sealed && refuse(post, 502);
    rig.posts = [];
    expect(failure(await post(fetch))?.message).toContain("the relay could be steering");
    expect(rig.sealed.length).toBeLessThanOrEqual(left / 1000);
  });

  test("nothing is sent while fewer than min_nodes pass", async () => {
    rig.meddle = (post) => post.method === "POST" && post.node !== "node-1" && refuse(post, 502);
    const service = `min_nodes = 2\n${rig.service.replace(/^min_nodes.*/m, "")}`;
    expect(failure(await post(rig.client({}, service)))).toMatchObject({ check: "node" });
    expect(rig.sealed).toEqual([]);
  });

  test("overloaded models are tried three times, and the app gets the last one's word", async () => {
    for (let n = 1; n <= 6; n++)
      await rig.call("set", `model-${n}`, { status: 429, retry_after: "5" });
    const response = await post(rig.client());
    expect([response.status, nodesOf(rig.sealed).size]).toEqual([429, 3]);
    expect(Number(response.headers.get("retry-after"))).toBeGreaterThan(0);
    expect(await response.text()).toContain("told to refuse");
  });
});

test("busy nodes pass a prompt on, and then queue it", async () => {
  await rig.up({ nodes: 2, own_models: true, slots: 1, delay: 0.05, platform: "snp" });
  const fetch = rig.client();
  await Promise.all(["a", "b", "c", "d", "e"].map((content) => answered(fetch, content)));
  expect(rig.sealed.length).toBeGreaterThan(5);
  expect([...(await rig.prompts("model-1")), ...(await rig.prompts("model-2"))]).toHaveLength(5);
});
