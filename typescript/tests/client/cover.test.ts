import { describe, expect, test } from "vitest";

import { Holdback } from "../../src/cover/holdback.ts";
import { sizeClass } from "../../src/cover/padding.ts";
import { Unshaper } from "../../src/cover/unshaper.ts";
import { FormatError } from "../../src/errors.ts";
import { fromHex, text, toHex, utf8 } from "../../src/formats/bytes.ts";
import { ResponseDecoder } from "../../src/ohttp/bhttp.ts";
import { vector } from "./vectors.ts";

function decode(response: Uint8Array, step: number) {
  const [decoder, unshaper] = [new ResponseDecoder(Infinity), new Unshaper()];
  let data = "";
  for (let at = 0; at < response.length; at += step) {
    data += toHex(unshaper.feed(decoder.feed(response.subarray(at, at + step))));
  }
  decoder.finish();
  unshaper.finish();
  const { status, contentType, retryAfter = null, code = null } = unshaper.head!;
  return { status, content_type: contentType, retry_after: retryAfter, code, data };
}

type Case = { name: string; response: string; answer: object | null };

test.each(vector<Case[]>("cover"))("$name, however it is cut", ({ response, answer }) => {
  for (const step of [1, 7, Infinity]) {
    if (answer) expect(decode(fromHex(response), step)).toEqual(answer);
    else expect(() => decode(fromHex(response), step)).toThrow(FormatError);
  }
});

test("sizes fall in the published classes", () => {
  const { examples } = vector<{ examples: { size: number; class: number }[] }>("size-classes");
  expect(examples.map(({ size }) => sizeClass(size))).toEqual(examples.map((each) => each.class));
});

describe.each([
  ["/v1/chat/completions", "text/event-stream", 'data: {"a":1}\n\n', "data: [DONE]\n\n"],
  [
    "/v1/messages",
    "text/event-stream",
    'event: x\ndata: {"type":"x"}\n\n',
    'event: message_stop\ndata: {"type":"message_stop"}\n\n',
  ],
  [
    "/v1/responses",
    "text/event-stream",
    'data: {"type":"x"}\n\n',
    'data: {"type":"response.completed"}\n\n',
  ],
  ["/api/chat", "application/x-ndjson", '{"done":false}\n', '{"done":true}\n'],
])("%s", (path, kind, event, closing) => {
  test("gives whole events at once, and the closing one only at the end", () => {
    for (let cut = 0; cut < 2 * event.length; cut++) {
      const [holdback, all] = [new Holdback(path, kind), event + event + closing];
      const early = [...all.slice(0, cut)].map((c) => text(holdback.feed(utf8(c)), "")).join("");
      expect(early).toBe(cut < event.length ? "" : event);
      expect(early + text(holdback.feedLast(utf8(all.slice(cut))), "")).toBe(event + event);
      expect(text(holdback.rest(), "")).toBe(closing);
    }
  });
});

test("the end of an answer that is no stream waits too", () => {
  const holdback = new Holdback("/v1/chat/completions", "application/json");
  expect(holdback.feedLast(utf8('{"a":1}\n'))).toHaveLength(0);
  expect(text(holdback.rest(), "")).toBe('{"a":1}\n');
});
