// A client that follows docs/protocol.md and shares no code with ours.
//
// THIS IS A TEST OF THAT PAGE, NOT A CLIENT TO USE. It does not verify the vendors' signatures, so it
// believes any quote. It also leaves out checks 8 and 9, the strict parsing of records, ML-DSA-44,
// brief challenges, fetching tiles and rosters, twins, tokens, node choice and resending, and
// `fetch` adds outer fields of its own.
//
// Its input is a JSON array of calls, each [name, argument] for a function of CALLS. Its output is
// the array of their results, with {check, error} for each that failed.
import { createPrivateKey, createPublicKey, randomBytes } from "node:crypto";
import { json } from "node:stream/consumers";
import { BHttpDecoder, BHttpEncoder } from "bhttp-ts";
import { ChunkedOHTTPClient, frameChunk, OHTTPClient, parseFramedChunk } from "ohttp-ts";
import { demand, join, sha256, unhex, verify } from "./independent-checks.mjs";
import { unpack } from "./independent-parcel.mjs";
import { suite } from "./suites.mjs";

const COVER = "underseal-cover-v2";
const CHUNK = 16384;

function challengeKey() {
  const der = join(unhex("302e020100300506032b656e04220420"), sha256("underseal challenge key v1"));
  const { x } = createPublicKey(
    createPrivateKey({ key: der, format: "der", type: "pkcs8" }),
  ).export({
    format: "jwk",
  });
  const symmetricAlgorithms = [{ kdfId: 1, aeadId: 1 }];
  return { keyId: 0, kemId: 0x20, publicKey: Buffer.from(x, "base64url"), symmetricAlgorithms };
}

const clientFor = (Client, key) =>
  new Client(suite(key.kemId, key.symmetricAlgorithms[0].aeadId), key);

function innerRequest(path, headers, body) {
  const request = new Request(`https://underseal.invalid${path}`, {
    method: "POST",
    headers,
    body,
  });
  return new BHttpEncoder().encodeRequest(request);
}

async function post(service, node, headers, body, expected) {
  const url = `${service.relay.replace(/\/$/, "")}/${node}`;
  const reply = await fetch(url, { method: "POST", headers, body, redirect: "error" });
  const sealed = reply.status === 200 && reply.headers.get("content-type") === expected;
  demand(sealed, `a clear reply with status ${reply.status}`);
  return Buffer.from(await reply.arrayBuffer());
}

async function challenge(service, node, nonce) {
  const request = await innerRequest("/challenge", {}, join(nonce, [2, 0]));
  const { encapsulatedRequest, context } = await clientFor(OHTTPClient, challengeKey()).encapsulate(
    request,
  );
  const headers = { "content-type": "message/ohttp-req" };
  const sealed = await post(service, node, headers, encapsulatedRequest, "message/ohttp-res");
  const response = new BHttpDecoder().decodeResponse(await context.decryptResponse(sealed));
  demand(response.status === 200, "the challenge was refused");
  return unpack(Buffer.from(await response.arrayBuffer()));
}

function sizeClass(size) {
  let c = 2048;
  while (c < size) c += 16 * Math.floor((12 * c) / 1600);
  return c;
}

async function exchange(service, node, key, request) {
  const context = await clientFor(ChunkedOHTTPClient, key).createRequestContext();
  const parts = [context.header];
  let rest = Buffer.concat([request], sizeClass(request.length));
  for (; rest.length > CHUNK; rest = rest.subarray(CHUNK)) {
    parts.push(frameChunk(await context.sealChunk(rest.subarray(0, CHUNK)), false));
  }
  parts.push(frameChunk(await context.sealFinalChunk(rest), true));

  const headers = { "content-type": "message/ohttp-chunked-req", incremental: "?1" };
  const sealed = await post(service, node, headers, join(...parts), "message/ohttp-chunked-res");
  const opener = await context.createResponseContext(sealed.subarray(0, 16));
  const opened = [];
  for (rest = sealed.subarray(16); ;) {
    const { ciphertext, isFinal, bytesConsumed } = parseFramedChunk(rest, { endOfStream: true });
    if (isFinal) return join(...opened, await opener.openFinalChunk(ciphertext));
    opened.push(await opener.openChunk(ciphertext));
    rest = rest.subarray(bytesConsumed);
  }
}

function* records(content) {
  for (let at = 0; at < content.length;) {
    const type = content[at++];
    if (type === 0) continue;
    let length = type >= 128 ? type - 128 : Math.ceil((type - 64) / 2);
    if (type < 64) [length, at] = [content.readUInt16BE(at), at + 2];
    demand(at + length <= content.length, "a record is cut");
    yield { type, payload: content.subarray(at, (at += length)) };
  }
}

// The data of the records between HEAD and END. Strings here hold one byte in each character.
function decode(records) {
  let [data, envelope, stamp, texts, copied, closing] = ["", "", "", "", 0, false];
  for (const { type, payload } of records) {
    const text = payload.toString("latin1");
    if (type === 7 || type >= 128) {
      texts += text.slice(0, 2 ** 20 - texts.length);
      let holes = 2;
      data += envelope.replace("\x01", () => stamp).replaceAll("\x00", (zero) => (holes-- > 0 ? text : zero));
    } else if (type >= 64) {
      stamp = payload.toString("hex").slice(0, type - 64);
    } else if (type === 6) {
      const [start, end] = [payload.readUInt16BE(0), payload.readUInt16BE(2)];
      demand(start + end <= envelope.length, "too much of an envelope is kept");
      envelope = envelope.slice(0, start) + text.slice(4) + envelope.slice(envelope.length - end);
      demand(envelope.length <= 512, "an envelope is too long");
    } else if (type === 8) {
      const [start, length] = [payload.readUInt32BE(0), payload.readUInt32BE(4)];
      demand(payload.length === 8 && start + length <= texts.length, "a copy is out of reach");
      demand((copied += length) <= 8 * texts.length, "too much is copied");
      data += texts.slice(start, start + length);
    } else if (type === 5 && !closing && !text) {
      closing = true;
    } else {
      demand(type === 2, "a record of an unexpected type");
      data += text;
    }
  }
  return Buffer.from(data, "latin1");
}

async function answerIn(message) {
  const response = new BHttpDecoder().decodeResponse(message);
  const content = Buffer.from(await response.arrayBuffer());
  const coding = response.headers.get("content-encoding");
  if (coding === null) {
    const refusal = response.headers.get("underseal-error");
    return { status: response.status, refusal, data: content.toString("hex") };
  }
  demand(coding === COVER, "an unknown content coding");
  const [head, ...rest] = records(content);
  const end = rest.pop();
  demand(head?.type === 1 && end?.type === 3, "the answer is not whole");
  demand(head.payload.length >= 5 + head.payload[4], "the head is cut");
  const codeEnd = 5 + head.payload[4];
  return {
    status: head.payload.readUInt16BE(0),
    retry_after: head.payload.readUInt16BE(2) || null,
    code: head.payload.toString("latin1", 5, codeEnd) || null,
    content_type: head.payload.toString("latin1", codeEnd),
    data: join(decode(rest), end.payload).toString("hex"),
  };
}

async function chat({ service, node, path, document }) {
  const nonce = randomBytes(32);
  const evidence = await challenge(service, node, nonce);
  const now = Math.floor(Date.now() / 1000);
  const { key, models } = verify({ service, node, nonce, now, seen: [], evidence });
  const model = models.find(({ name }) => name === document.model);
  demand(model && !model.shared_cache, "the node does not serve that model", "model");
  const fields = {
    "content-type": "application/json",
    [COVER]: document.stream ? "stream" : "hold",
  };
  const request = await innerRequest(path, fields, JSON.stringify(document));
  return answerIn(await exchange(service, node, key, request));
}

function inBase64(value) {
  if (Buffer.isBuffer(value)) return value.toString("base64");
  if (Array.isArray(value)) return value.map(inBase64);
  if (value === null || typeof value !== "object") return value;
  return Object.fromEntries(Object.entries(value).map(([key, item]) => [key, inBase64(item)]));
}

const CALLS = {
  chat,
  sizeClass,
  unpack: (parcel) => inBase64(unpack(unhex(parcel))),
  uncover: (response) => answerIn(unhex(response)),
  verify(input) {
    const { hardwareId, release, models, key } = verify({ ...input, nonce: unhex(input.nonce) });
    const names = models.map(({ name }) => name);
    return { hardware_id: hardwareId, release: release.name, models: names, key_id: key.keyId };
  },
};

const results = [];
for (const [name, argument] of await json(process.stdin)) {
  try {
    results.push(await CALLS[name](argument));
  } catch (error) {
    results.push({ check: error.check ?? null, error: String(error) });
  }
}
console.log(JSON.stringify(results));
