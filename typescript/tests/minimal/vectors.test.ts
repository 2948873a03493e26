import { readFileSync } from "node:fs";
import { describe, expect, test } from "vitest";

import { FormatError, Refusal } from "../../src/errors.ts";
import { text, utf8 } from "../../src/formats/bytes.ts";
import type { Model } from "../../src/generated/records.ts";
import * as minimal from "../../src/minimal/index.ts";

interface Case {
  method: string;
  target: string;
  fields: minimal.Fields;
  body: string;
  server: Model["server"];
  extra_fields: string[];
  expected: object;
}

const file = new URL("../../../docs/vectors/requests.json", import.meta.url);
const vectors = JSON.parse(readFileSync(file, "utf8")) as {
  requests: Case[];
  listings: {
    models: Model[];
    served: string[];
    cases: { target: string; name: string | null; containers: string[]; expected: object }[];
  };
  floats: { answer: string; expected: string };
  conversation: { body: string; expected: { answer?: string[] } }[];
};
const MODEL = { name: "m", server: "vllm", extra_fields: [] } as const;
const RESPONSES = "/v1/responses";

const shown = (data: Uint8Array) => text(data, "the body");
const post = (target: string, body: string | Uint8Array) =>
  minimal.parse("POST", target, [], typeof body === "string" ? utf8(body) : body) as minimal.Call;

function outcome(target: string, answer: () => object): object {
  try {
    return answer();
  } catch (error) {
    if (!(error instanceof Refusal)) throw error;
    return { status: error.status, body: shown(minimal.errorBody(target, error)) };
  }
}

describe("the shared vectors", () => {
  test("each request gives Python's bytes or refusal", () => {
    for (const each of vectors.requests) {
      const found = outcome(each.target, () => {
        const call = minimal.parse(each.method, each.target, each.fields, utf8(each.body));
        if (call instanceof minimal.Listing) return call;
        const [fields, body] = call.minimal({ ...each, name: "m" });
        const { path, stream, dropped, wantsFloats: wants_floats } = call;
        const content_type = fields[0]![1];
        return { path, stream, wants_floats, dropped, content_type, body: shown(body) };
      });
      expect(found, each.body).toEqual(each.expected);
    }
  });

  test.each(vectors.listings.cases)("$target $name", ({ target, name, containers, expected }) => {
    const { models, served } = vectors.listings;
    const answer = () => {
      if (name) return minimal.description(name, models);
      const { path } = minimal.parse("GET", target, [], new Uint8Array());
      return minimal.listing(path, models, new Set(served), containers);
    };
    expect(outcome(target, () => ({ body: shown(answer()) }))).toEqual(expected);
  });

  test("floats", () => {
    expect(shown(minimal.asFloats(utf8(vectors.floats.answer)))).toBe(vectors.floats.expected);
  });

  test("a conversation", () => {
    const memory = new minimal.Memory();
    for (const [number, { body, expected }] of vectors.conversation.entries()) {
      const found = outcome(RESPONSES, () => {
        const [call, recorder] = memory.recall(post(RESPONSES, body));
        if (recorder) recorder.ending = `_${number}`;
        const { answer } = expected;
        const given = answer?.map((piece) => shown(recorder?.feed(utf8(piece)) ?? utf8(piece)));
        return { body: shown(call.minimal(MODEL)[1]), answer, given };
      });
      expect(found).toEqual(expected);
    }
  });
});

test.each([
  ["bad UTF-8", Uint8Array.of(...utf8('{"model":"'), 0xed, 0xa0, 0x80, ...utf8('"}')), "not valid"],
  ["too many bytes", new Uint8Array(minimal.MAX_REQUEST_BYTES + 1), "over 36 MiB"],
  ["too many values", utf8(`[${"1,".repeat(500_000)}1]`), "500,000 JSON values"],
  ["brackets that never close", utf8("[".repeat(400_000)), "not valid"],
])("%s is refused", (_, body, message) => {
  expect(() => post("/api/chat", body)).toThrow(message);
});

test.each(["[]", '{"data":[{}]}', '{"data":[{"embedding":"AAA="}]}'])(
  "%s has no vectors",
  (bad) => {
    expect(() => minimal.asFloats(utf8(bad))).toThrow(FormatError);
  },
);

describe("the memory of answers", () => {
  const recall = (memory: minimal.Memory, body: object) =>
    memory.recall(post(RESPONSES, JSON.stringify({ model: "m", ...body })));

  function answered(memory: minimal.Memory, input: string, output: object[] = []) {
    const given = recall(memory, { input })[1]!.feed(utf8(JSON.stringify({ id: "resp", output })));
    return JSON.parse(shown(given)) as { id: string; output: { id: string }[] };
  }

  test("forgets what was used longest ago, though the server repeats its ids", () => {
    const memory = new minimal.Memory(25_000);
    const [used, unused] = ["a", "b"].map((mark) => answered(memory, mark.repeat(10_000)).id);
    recall(memory, { previous_response_id: used });
    answered(memory, "c".repeat(10_000));
    const [call] = recall(memory, { previous_response_id: used });
    expect(shown(call.minimal(MODEL)[1])).toContain("aaaa");
    expect(() => recall(memory, { previous_response_id: unused })).toThrow("does not remember");
  });

  test("lets no references swell a request past its limit", () => {
    const memory = new minimal.Memory();
    const { id } = answered(memory, "a", [{ id: "msg", content: "x".repeat(1 << 20) }]).output[0]!;
    expect(() => recall(memory, { input: Array(40).fill({ id }) })).toThrow("with its history");
  });
});
