import type { AEADFactory } from "hpke";
import { ChunkedOHTTPServer, KeyConfig } from "ohttp-ts";
import { afterEach, expect, test, vi } from "vitest";

import { FormatError } from "../../src/errors.ts";
import { concat, fromHex, toHex, utf8 } from "../../src/formats/bytes.ts";
import { prefixed, requestParts } from "../../src/ohttp/bhttp.ts";
import type { Opener } from "../../src/ohttp/opener.ts";
import { seal, sealChallenge } from "../../src/ohttp/seal.ts";
import { suiteOf } from "../../src/ohttp/suites.ts";
import { vector } from "./vectors.ts";

afterEach(() => vi.unstubAllGlobals());

async function exchange(kemId: number, aeadId: number) {
  const offer = { keyId: 1, kemId, suites: [[1, aeadId] as const] };
  const [suite, responseCrypto] = await suiteOf({ ...offer, publicKey: new Uint8Array() });
  const config = await KeyConfig.generate([suite], 1);
  const sealed = await seal({ ...offer, publicKey: config.publicKey }, "GET", "/");
  const server = await new ChunkedOHTTPServer([config], { responseCrypto }).createRequestContext(
    sealed.bytes,
  );
  const request = await server.openFinalChunk(sealed.bytes.subarray(server.bytesConsumed + 1));
  const sealer = await server.createResponseContext();
  const chunks = [prefixed(await sealer.sealChunk(utf8("a".repeat(60)))), Uint8Array.of(0)];
  const reply = concat(sealer.responseNonce, ...chunks, await sealer.sealFinalChunk(utf8("b")));
  return { sealed, request, reply };
}

async function open(opener: Opener, reply: Uint8Array, step = 1) {
  const opened: Uint8Array[] = [];
  for (let at = 0; at < reply.length; at += step)
    await opener.feed(reply.subarray(at, at + step), opened);
  return concat(...opened, await opener.finish());
}

test.each([
  [0x647a, 1],
  [0x20, 2],
  [0x10, 3],
])("KEM %i with AEAD %i is padded, and its reply opens", async (kem, aead) => {
  const { sealed, request, reply } = await exchange(kem, aead);
  expect(request).toHaveLength(2048);
  for (const step of [1, 5, 1000]) {
    expect(await open(sealed.opener(), reply, step)).toEqual(utf8(`${"a".repeat(60)}b`));
  }
});

test.each([1, 2])("AEAD %i is the same cipher without WebCrypto", async (id) => {
  const offer = { keyId: 1, kemId: 0x20, suites: [[1, id] as const], publicKey: new Uint8Array() };
  const [, web] = await suiteOf(offer);
  vi.stubGlobal("crypto", {});
  const [, plain] = await suiteOf(offer);
  const { Nk, Nn } = (plain.aead as AEADFactory)();
  const parts = [new Uint8Array(Nk).fill(7), new Uint8Array(Nn), utf8("final")] as const;
  const sealed = await (plain.aead as AEADFactory)().Seal(...parts, utf8("a"));
  vi.unstubAllGlobals();
  expect(await (web.aead as AEADFactory)().Open(...parts, sealed)).toEqual(utf8("a"));
});

test("a reply that is cut or changed anywhere never counts as whole", async () => {
  const { sealed, reply } = await exchange(0x20, 1);
  for (let at = 0; at < reply.length; at++) {
    const changed = reply.map((byte, place) => byte ^ Number(place === at));
    await expect(open(sealed.opener(), reply.subarray(0, at), 9)).rejects.toThrow(FormatError);
    await expect(open(sealed.opener(), changed, 9)).rejects.toThrow(FormatError);
  }
});

test("a chunk past the limit is refused before it has come", async () => {
  const { sealed, reply } = await exchange(0x20, 1);
  const start = concat(reply.subarray(0, 16), fromHex("80004011"));
  await expect(sealed.opener().feed(start, [])).rejects.toThrow("holds over 16384 bytes");
});

test("a challenge is the published one", async () => {
  const known = vector<{ nonce: string; request: string; sealed_request: string }>("challenge");
  const parts = requestParts("POST", "/challenge", [], fromHex(`${known.nonce}0200`));
  expect(toHex(concat(...parts))).toBe(known.request);
  const sealed = toHex((await sealChallenge(false)).bytes);
  expect([sealed.length, sealed.slice(0, 14)]).toEqual([
    known.sealed_request.length,
    known.sealed_request.slice(0, 14),
  ]);
});
