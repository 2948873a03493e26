// An ohttp-ts client. Each line of input is a call, in JSON with bytes in base64:
//   {keys, url, chunked, kem, aead, method, target, headers, body}
// Each line of output is an event, written as it happens:
//   {status, headers}, then any number of {piece}, then {end}; or {error} at any point.
import { createInterface } from "node:readline";
import { ChunkedOHTTPClient, KeyConfig, OHTTPClient } from "ohttp-ts";
import { options, suite } from "./suites.mjs";

const emit = (event) => console.log(JSON.stringify(event));

async function run(call) {
  const cipherSuite = suite(call.kem, call.aead);
  const configs = KeyConfig.parseMultiple(Buffer.from(call.keys, "base64"));
  const Client = call.chunked ? ChunkedOHTTPClient : OHTTPClient;
  const client = new Client(cipherSuite, KeyConfig.select(cipherSuite, configs), options(true));

  const body = call.body ? Buffer.from(call.body, "base64") : null;
  const request = new Request(call.target, { method: call.method, headers: call.headers, body });
  const { init, context } = await client.encapsulateRequest(request);
  const outer = await fetch(call.url, init);
  if (!outer.ok) throw new Error(`${outer.status} in the clear: ${await outer.text()}`);

  const response = await context.decapsulateResponse(outer);
  emit({ status: response.status, headers: Object.fromEntries(response.headers) });
  for await (const piece of response.body ?? []) {
    emit({ piece: Buffer.from(piece).toString("base64") });
  }
  emit({ end: true });
}

for await (const line of createInterface({ input: process.stdin })) {
  await run(JSON.parse(line)).catch((error) => emit({ error: String(error) }));
}
