// An ohttp-ts gateway on loopback. It prints {port, keys}, and runs until its input closes.
// A GET at any path gives the key list. The inner request is answered by its path:
//   /stream   "first", and then "second" only once /release has been asked for
//   any other status 201 with the request's body, and its method, URL and x-test field as fields
import { createServer } from "node:http";
import { Readable } from "node:stream";
import { pipeline } from "node:stream/promises";
import { ChunkedOHTTPServer, KeyConfig, OHTTPServer } from "ohttp-ts";
import { AEADS, KEMS, options, suite } from "./suites.mjs";

const configs = [];
for (const kem of KEMS.keys()) {
  const suites = [...AEADS.keys()].map((aead) => suite(kem, aead));
  configs.push(await KeyConfig.generate(suites, configs.length + 1));
}
const keys = Buffer.from(KeyConfig.serializeMultiple(configs));
const whole = new OHTTPServer(configs, options(true));
const chunked = new ChunkedOHTTPServer(configs, options(false));

let release = () => {};

async function* stream(released) {
  yield Buffer.from("first");
  await released;
  yield Buffer.from("second");
}

async function answer(request) {
  const body = await request.arrayBuffer();
  const { pathname } = new URL(request.url);
  if (pathname === "/stream") {
    return new Response(ReadableStream.from(stream(new Promise((done) => (release = done)))));
  }
  if (pathname === "/release") release();
  const headers = {
    "x-method": request.method,
    "x-url": request.url,
    "x-test": request.headers.get("x-test") ?? "",
  };
  return new Response(body, { status: 201, headers });
}

async function handle(incoming, outgoing) {
  if (incoming.method === "GET") {
    outgoing.writeHead(200, { "content-type": "application/ohttp-keys" }).end(keys);
    return;
  }
  const gateway = incoming.headers["content-type"] === "message/ohttp-req" ? whole : chunked;
  const { request, context } = await gateway.decapsulateRequest(
    new Request("http://gateway.invalid/", {
      method: "POST",
      headers: { "content-type": incoming.headers["content-type"] },
      body: Readable.toWeb(incoming),
      duplex: "half",
    }),
  );
  const sealed = await context.encapsulateResponse(await answer(request));
  outgoing.writeHead(sealed.status, Object.fromEntries(sealed.headers));
  await pipeline(sealed.body, outgoing);
}

const server = createServer((incoming, outgoing) =>
  handle(incoming, outgoing).catch((error) =>
    outgoing.headersSent ? outgoing.destroy() : outgoing.writeHead(400).end(String(error)),
  ),
);
server.listen(0, "127.0.0.1", () => {
  console.log(JSON.stringify({ port: server.address().port, keys: keys.toString("base64") }));
});
process.stdin.on("end", () => process.exit()).resume();
