/** Our parsers. Each may accept its input or throw an `UndersealError`, and some promise more. */

import { deflateSync, inflateSync } from "node:zlib";
import { stringify } from "smol-toml";
import { expect } from "vitest";

import { Holdback } from "../../src/cover/holdback.ts";
import { Unshaper } from "../../src/cover/unshaper.ts";
import { concat, fromHex, text, utf8 } from "../../src/formats/bytes.ts";
import { decodeList } from "../../src/formats/keyconfig.ts";
import { readEntry } from "../../src/formats/manifest.ts";
import { fromJson, toJson } from "../../src/formats/schema.ts";
import { Evidence, Statement } from "../../src/generated/records.ts";
import * as minimal from "../../src/minimal/index.ts";
import { prefixed, ResponseDecoder } from "../../src/ohttp/bhttp.ts";
import { ChunkedOpener } from "../../src/ohttp/opener.ts";
import { parsePolicy } from "../../src/tlog/policy.ts";
import { signaturesIn } from "../../src/tokens/issuer.ts";
import * as verifier from "../../src/verify/index.ts";
import { vector } from "../client/vectors.ts";
import { EVIDENCE } from "../conformance/suites.ts";
import { type Below, mutate, pick } from "./mutate.ts";

export interface Target {
  seeds: Uint8Array[];
  /** How many inputs it gets in an ordinary run of the tests. */
  rounds?: number;
  run(data: Uint8Array, below: Below): unknown;
}

const NODES = EVIDENCE.map(({ input, parcel }) => ({
  ...(input as { node: string; nonce: string; now: number }),
  toml: stringify(input.service),
  parcel: fromHex(parcel),
  evidence: verifier.unpack(fromHex(parcel))[0],
}));
const STATEMENTS = NODES.map(({ evidence }) => evidence.statement);
const { requests, floats } = vector<{
  requests: { target: string; body: string; expected: { path?: string } }[];
  floats: { answer: string };
}>("requests");
const FORM =
  '--b\r\nContent-Disposition: form-data; name="model"\r\n\r\nm\r\n--b\r\nContent-Disposition: ' +
  'form-data; name="file"; filename="a.wav"\r\nContent-Type: audio/wav\r\n\r\nRIFF\r\n--b--\r\n';
const COMPLETED =
  'event: x\ndata: {"type":"response.completed","response":{"id":"resp_1","output":' +
  '[{"id":"msg_1","type":"message","role":"assistant","content":[]}]}}\n\n';

function cut(data: Uint8Array, step: number): Uint8Array[] {
  const length = Math.ceil(data.length / step);
  return Array.from({ length }, (_, at) => data.subarray(at * step, (at + 1) * step));
}

/** Reads `data` whole and in small pieces. Both must give the same, or both must fail. */
async function anySplit(data: Uint8Array, below: Below, read: (pieces: Uint8Array[]) => unknown) {
  const [whole, split] = await Promise.allSettled(
    [[data], cut(data, 1 + below(40))].map(async (pieces) => await read(pieces)),
  );
  expect(split!.status).toBe(whole!.status);
  if (split!.status === "rejected") throw split!.reason;
  expect(JSON.stringify(split)).toBe(JSON.stringify(whole));
}

function minimised(path: string, fields: minimal.Fields, body: Uint8Array) {
  const [call] = new minimal.Memory().recall(
    minimal.parse("POST", path, fields, body) as minimal.Call,
  );
  return call.minimal({ name: "m", server: "vllm", extra_fields: [] });
}

function minimisedTwice(path: string, fields: minimal.Fields, body: Uint8Array): void {
  const once = minimised(path, fields, body);
  const shown = ([, content]: typeof once) => Buffer.from(content).toString("latin1");
  expect(shown(minimised(path, ...once))).toBe(shown(once));
}

/** Returns each place in a record that holds bytes or text. */
function leaves(holder: object): [Record<string, unknown>, string][] {
  return Object.entries(holder).flatMap(([key, value]: [string, unknown]) => {
    const leaf = value instanceof Uint8Array || key === "collateral" || key === "response";
    if (leaf) return [[holder as Record<string, unknown>, key]];
    return value && typeof value === "object" ? leaves(value) : [];
  });
}

export const TARGETS: Record<string, Target> = {
  toml: {
    seeds: NODES.map(({ toml }) => utf8(toml)),
    run: (data) => verifier.parseService(new TextDecoder().decode(data)),
  },
  policy: {
    seeds: NODES.map(({ toml }) => utf8(verifier.parseService(toml).log.policy)),
    run: (data) => parsePolicy(text(data, "the policy")),
  },
  zlib: {
    seeds: STATEMENTS.map((each) => deflateSync(each)),
    run: (data) =>
      expect(Buffer.compare(verifier.inflate(data, 1 << 16, "it"), inflateSync(data))).toBe(0),
  },
  parcel: {
    seeds: NODES.map(({ parcel }) => inflateSync(parcel)),
    rounds: 200,
    run: (data) => verifier.unpack(deflateSync(data, { level: 0 })),
  },
  statement: {
    seeds: STATEMENTS,
    run(data) {
      const written = toJson(fromJson(data, Statement, "it"), Statement);
      expect(text(toJson(fromJson(written, Statement, "it"), Statement), "")).toBe(
        text(written, ""),
      );
    },
  },
  keys: { seeds: STATEMENTS.map((each) => fromJson(each, Statement, "").keys), run: decodeList },
  manifest: { seeds: NODES.map(({ evidence }) => evidence.log.manifest), run: readEntry },

  /** Quotes, certificates, GPU tokens, boot events and proofs. It changes one of them itself. */
  evidence: {
    seeds: [new Uint8Array()],
    rounds: 120,
    async run(_, below) {
      const { toml, node, nonce, now, evidence: honest } = pick(NODES, below);
      const evidence = fromJson(toJson(honest, Evidence), Evidence, "");
      const [holder, key] = pick(leaves(evidence), below);
      const old = holder[key] as string | Uint8Array;
      holder[key] =
        typeof old === "string"
          ? new TextDecoder().decode(mutate([utf8(old)], below))
          : mutate([old], below);
      const [service, trust] = [
        verifier.parseService(toml),
        verifier.trustOf({ allowSimulated: true }),
      ];
      const appraisal = await verifier.appraise(
        evidence,
        fromHex(nonce),
        service,
        now,
        () => {},
        trust,
      );
      await verifier.admit(node, appraisal, appraisal.head, service, now, () => {});
      expect([evidence.statement, evidence.log.manifest]).toEqual([
        honest.statement,
        honest.log.manifest,
      ]);
    },
  },

  /** With a cipher that hides nothing, since a tag would stop every changed input. */
  chunks: {
    seeds: [
      concat(
        new Uint8Array(16),
        ...[17, 70].map((size) => prefixed(new Uint8Array(size))),
        new Uint8Array(20),
      ),
    ],
    run: (data, below) =>
      anySplit(data, below, async (pieces) => {
        const open = (chunk: Uint8Array) => Promise.resolve(chunk);
        const context = { openChunk: open, openFinalChunk: open };
        const [opener, opened] = [
          new ChunkedOpener(16, () => Promise.resolve(context as never)),
          [] as Uint8Array[],
        ];
        for (const piece of pieces) await opener.feed(piece, opened);
        return [...opened, await opener.finish()].map((chunk) => chunk.join());
      }),
  },
  cover: {
    seeds: vector<{ response: string }[]>("cover")
      .map(({ response }) => fromHex(response))
      .filter((seed) => seed.length < 5000),
    run: (data, below) =>
      anySplit(data, below, (pieces) => {
        const [decoder, unshaper] = [new ResponseDecoder(1 << 20), new Unshaper()];
        const content = pieces.map((piece) => unshaper.feed(decoder.feed(piece)));
        decoder.finish();
        expect(decoder.head).toBeDefined();
        unshaper.finish();
        const { status, contentType } = unshaper.head!;
        new Response(null, { status, headers: { "content-type": contentType } });
        return [unshaper.head, content.flatMap((piece) => [...piece]).join()];
      }),
  },
  events: {
    seeds: [utf8(`data: {"type":"x"}\n\n${COMPLETED}`)],
    run(data, below) {
      const [holdback, at] = [
        new Holdback("/v1/responses", "text/event-stream"),
        below(data.length),
      ];
      const parts = [
        holdback.feed(data.subarray(0, at)),
        holdback.feedLast(data.subarray(at)),
        holdback.rest(),
      ];
      expect(Buffer.compare(concat(...parts), data)).toBe(0);
      const call = minimal.parse("POST", "/v1/responses", [], utf8('{"model":"m","stream":true}'));
      new minimal.Memory().recall(call as minimal.Call)[1]!.feed(data);
    },
  },
  floats: { seeds: [utf8(floats.answer)], run: minimal.asFloats },
  batch: {
    seeds: [prefixed(concat(fromHex("010002"), new Uint8Array(257)))],
    run: (data) => signaturesIn(data, 2).forEach((each) => expect(each?.length ?? 256).toBe(256)),
  },

  /** The input is a path, a space and a body. */
  requests: {
    seeds: requests
      .filter(({ expected }) => expected.path)
      .map(({ target, body }) => utf8(`${target} ${body}`)),
    rounds: 4000,
    run(data) {
      const at = data.indexOf(32);
      minimisedTwice(new TextDecoder().decode(data.subarray(0, at)), [], data.subarray(at + 1));
    },
  },
  forms: {
    seeds: [utf8(FORM)],
    run: (data) =>
      minimisedTwice(
        "/v1/audio/transcriptions",
        [["content-type", "multipart/form-data; boundary=b"]],
        data,
      ),
  },
};
