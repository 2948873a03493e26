/** For the same request, no party can tell this client from Python's. */

import { beforeAll, describe, expect, test } from "vitest";

import { BASE, chat, type Post, Rig } from "../support/sandbox.ts";

const rig = new Rig();
const REQUESTS = [
  ["a chat", "/v1/chat/completions", JSON.stringify(chat("Grüße 👋", { user: "me" }))],
  [
    "a stream of several chunks",
    "/v1/chat/completions",
    JSON.stringify(chat("long ".repeat(9000), { stream: true })),
  ],
  [
    "odd numbers",
    "/v1/messages",
    '{"temperature":1.0,"max_tokens":9,"model":"stand-in","messages":[{"content":"\\u0041","role":"user"}]}',
  ],
  ["vectors", "/v1/embeddings", '{"model":"stand-in","input":["a"]}'],
];

/** All that the relay sees but the random bytes: fields, suite, and the length of each chunk. */
function shapeOf({ rawHeaders, body, sealed }: Post) {
  const cuts = [];
  for (let at = 7 + 1120; sealed && body[at]; at += 4 + 16400) cuts.push(body.readUint32BE(at));
  return { rawHeaders, suite: body.toString("hex", 1, 7), length: body.length, cuts };
}

async function seen() {
  const [challenge, prompt] = [rig.posts[0]!, rig.sealed[0]!].map(shapeOf);
  const gateway = (await rig.call<string>("opened")).replace(/token="[\w-]{472}"/, "a token");
  rig.posts = [];
  return { challenge, prompt, gateway, model: await rig.prompts() };
}

describe.each([{}, { nodes: 2, tokens: true }])("in the sandbox %j", (options) => {
  beforeAll(() => rig.up(options));

  test.each(REQUESTS)("%s", async (_, path, body) => {
    expect(await rig.call("ask", rig.relay, path, body)).toBe(200);
    const python = await seen();
    const fetch = rig.client({ trustIssuer: true });
    await (await fetch(BASE + path, { method: "POST", body })).text();
    expect(await seen()).toEqual(python);
    expect([python.prompt?.suite, python.model.length]).toEqual(["647a00010001", 1]);
  });
});
