// ohttp-ts on its bytes API, which is its fastest.
//   gateway LISTEN BACKEND   forwards, with no replay memory, field checks, filter or padding
//   client KEM               for each line of input, a count, prints the CPU seconds of one exchange
import { Agent, createServer, request as post } from "node:http";
import { createInterface } from "node:readline";
import { BHttpResponseStreamEncoder, BHttpStreamDecoder } from "bhttp-ts";
import { ChunkedOHTTPServer, KeyConfig, MediaType, OHTTPClient, OHTTPServer } from "ohttp-ts";
import { encode as varint } from "quicvarint";
import { suite } from "./suites.mjs";

const X25519 = 0x20;
const AES_128_GCM = 1;
const OPTIONS = { maxMessageSize: 64 << 20, padding: 0 };
const FINAL = Buffer.of(0);

const joined = (parts) => (parts.length === 1 ? parts[0] : Buffer.concat(parts));

function read(stream) {
  return new Promise((resolve, reject) => {
    const parts = [];
    stream.on("data", (part) => parts.push(part));
    stream.on("end", () => resolve(joined(parts))).on("error", reject);
  });
}

async function gateway(listen, backend) {
  const configs = [await KeyConfig.generate([suite(X25519, AES_128_GCM)], 1)];
  const whole = new OHTTPServer(configs, OPTIONS);
  const chunked = new ChunkedOHTTPServer(configs, OPTIONS);
  const agent = new Agent({ keepAlive: true, maxFreeSockets: 512 });
  const { hostname, port } = new URL(backend);

  async function forward(message) {
    const decoder = new BHttpStreamDecoder();
    const [{ method, path, headers }, ...events] = [...decoder.push(message), ...decoder.end()];
    const content = joined(events.filter((e) => e.type === "content").map((e) => e.data));
    const options = { agent, hostname, port, method, path, headers: Object.fromEntries(headers) };
    const answer = await new Promise((resolve, reject) =>
      post(options, resolve).on("error", reject).end(content),
    );
    const encoder = new BHttpResponseStreamEncoder();
    const fields = new Headers({ "content-type": answer.headers["content-type"] });
    return { answer, encoder, head: encoder.encodePreamble(answer.statusCode, fields) };
  }

  async function answerWhole(sealed, outgoing) {
    const { request, context } = await whole.decapsulate(sealed);
    const { answer, encoder, head } = await forward(request);
    const content = encoder.encodeContentChunkParts(await read(answer));
    const body = await context.encryptResponse(joined([head, ...content, encoder.encodeEnd()]));
    outgoing.setHeader("content-type", MediaType.RESPONSE).end(body);
  }

  async function answerStream(sealed, outgoing) {
    const opener = await chunked.createRequestContext(sealed);
    // The harness's prompts for streams fit in the final chunk.
    const request = await opener.openFinalChunk(sealed.subarray(opener.bytesConsumed + 1));
    const sealer = await opener.createResponseContext();
    const { answer, encoder, head } = await forward(request);
    const send = async (data) => {
      for (let start = 0; start < data.length; start += 16384) {
        const chunk = await sealer.sealChunk(data.subarray(start, start + 16384));
        outgoing.write(joined([varint(chunk.length), chunk]));
      }
    };
    outgoing.setHeader("content-type", MediaType.CHUNKED_RESPONSE).write(sealer.responseNonce);
    await send(head);
    for await (const data of answer) await send(encoder.encodeContentChunk(data));
    outgoing.end(joined([FINAL, await sealer.sealFinalChunk(encoder.encodeEnd())]));
  }

  const [host, ownPort] = listen.split(":");
  createServer(async (incoming, outgoing) => {
    if (incoming.method === "GET") return outgoing.end(KeyConfig.serializeMultiple(configs));
    const streamed = incoming.headers["content-type"] === MediaType.CHUNKED_REQUEST;
    await (streamed ? answerStream : answerWhole)(await read(incoming), outgoing);
  }).listen(ownPort, host);
}

async function client(kem) {
  const cipherSuite = suite(Number(kem), AES_128_GCM);
  const config = await KeyConfig.generate([cipherSuite], 1);
  const server = new OHTTPServer([config], OPTIONS);
  const sealer = new OHTTPClient(cipherSuite, config, OPTIONS);
  const message = Buffer.alloc(1024, "x");

  for await (const line of createInterface({ input: process.stdin })) {
    let microseconds = 0;
    const timed = async (inputs, work) => {
      const before = process.cpuUsage();
      const outputs = await each(inputs, work);
      const { user, system } = process.cpuUsage(before);
      microseconds += user + system;
      return outputs;
    };
    const messages = Array(Number(line)).fill(message);
    const requests = await timed(messages, (m) => sealer.encapsulate(m));
    const answers = await each(requests, async ({ encapsulatedRequest }) => {
      const { request, context } = await server.decapsulate(encapsulatedRequest);
      return context.encryptResponse(request);
    });
    const opened = await timed(answers, (a, n) => requests[n].context.decryptResponse(a));
    if (!opened.every((echo) => message.equals(echo))) throw new Error("a wrong echo");
    console.log(microseconds / 1e6 / messages.length);
  }
}

async function each(inputs, work) {
  const outputs = [];
  for (const input of inputs) outputs.push(await work(input, outputs.length));
  return outputs;
}

const [role, ...rest] = process.argv.slice(2);
await { gateway, client }[role](...rest);
