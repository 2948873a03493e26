/** Seals a request as Oblivious HTTP, each time under a new HPKE context. */

import { ChunkedOHTTPClient, type KeyConfig as LibraryKey, OHTTPClient } from "ohttp-ts";

import { pad } from "../cover/padding.ts";
import { FormatError } from "../errors.ts";
import { CHALLENGE_KEY, type KeyConfig } from "../formats/keyconfig.ts";
import { NONCE_SIZE, PATH, VERSION } from "../generated/challenge.ts";
import { MAX_CHUNK } from "../generated/ohttp.ts";
import { MAX_EVIDENCE, MAX_STREAMED_ANSWER } from "../generated/protocol.ts";
import { randomBytes } from "../io/random.ts";
import { type Fields, prefixed, requestParts } from "./bhttp.ts";
import { EMPTY, join } from "./buffers.ts";
import { ChunkedOpener, type Opener, WholeOpener } from "./opener.ts";
import { suiteOf } from "./suites.ts";

export interface Sealed {
  readonly bytes: Uint8Array;
  readonly chunked: boolean;
  /** Returns a new opener, for one reply to these bytes. */
  opener(): Opener;
}

/** Pads a request and seals it to an attested key. */
export function seal(
  key: KeyConfig,
  method: string,
  path: string,
  fields: Fields = [],
  content = EMPTY,
): Promise<Sealed> {
  return sealChunks(key, pad(requestParts(method, path, fields, content)));
}

/** Seals a message in chunks. Every client cuts it alike, since the relay sees the cuts. */
export async function sealChunks(key: KeyConfig, message: Uint8Array): Promise<Sealed> {
  const [suite, config, options] = await settingsFor(key);
  const client = new ChunkedOHTTPClient(suite, config, options);
  const context = await client.createRequestContext().catch(() => {
    throw new FormatError("the gateway's public key cannot be used");
  });
  const parts: Uint8Array[] = [context.header];
  let start = 0;
  for (; start + MAX_CHUNK < message.length; start += MAX_CHUNK) {
    parts.push(prefixed(await context.sealChunk(message.subarray(start, start + MAX_CHUNK))));
  }
  parts.push(Uint8Array.of(0), await context.sealFinalChunk(message.subarray(start)));
  const nonceSize = Math.max(suite.AEAD.Nk, suite.AEAD.Nn);
  return {
    bytes: join(parts),
    chunked: true,
    opener: () => new ChunkedOpener(nonceSize, (nonce) => context.createResponseContext(nonce)),
  };
}

/** Makes a challenge. Its key is public, and protects nothing. */
export async function sealChallenge(brief: boolean): Promise<Sealed & { nonce: Uint8Array }> {
  const nonce = randomBytes(NONCE_SIZE);
  const content = Uint8Array.of(...nonce, VERSION, Number(brief));
  const client = new OHTTPClient(...(await settingsFor(CHALLENGE_KEY)));
  const sealed = await client.encapsulate(join(requestParts("POST", PATH, [], content)));
  return {
    nonce,
    bytes: sealed.encapsulatedRequest,
    chunked: false,
    opener: () => new WholeOpener(MAX_EVIDENCE, (reply) => sealed.context.decryptResponse(reply)),
  };
}

async function settingsFor(key: KeyConfig) {
  const [suite, responseCrypto] = await suiteOf(key);
  const symmetricAlgorithms = [{ kdfId: suite.KDF.id, aeadId: suite.AEAD.id }];
  const config = { ...key, symmetricAlgorithms } as LibraryKey;
  // The readers of a response hold it to its own limit, which is lower.
  return [suite, config, { responseCrypto, maxMessageSize: 4 * MAX_STREAMED_ANSWER }] as const;
}
