/** Reads what an app passed to `fetch`. */

import { ConfigError } from "../errors.ts";
import { utf8 } from "../formats/bytes.ts";
import { AUTHORITY } from "../generated/protocol.ts";
import type { AppRequest } from "../session/session.ts";

const BASE_URL = `https://${AUTHORITY}`;

/** Refuses any other URL, as an SDK's call that missed this `fetch` would go there unsealed. */
export function targetOf(input: RequestInfo | URL): string {
  const url = typeof input === "object" && "url" in input ? input.url : String(input);
  if (url.startsWith(`${BASE_URL}/`)) return url.slice(BASE_URL.length).replace(/#.*/s, "");
  // The URL is not shown, since it can hold a password.
  throw new ConfigError(
    `set the base URL to ${BASE_URL}/v1 for OpenAI's API, or ${BASE_URL} for Anthropic's or ` +
      "Ollama's. With any other, a request that misses this fetch leaves unsealed. This one was " +
      "not sent",
  );
}

export async function readRequest(
  target: string,
  input: RequestInfo | URL,
  init: RequestInit = {},
): Promise<AppRequest> {
  const whole = typeof input === "object" && "url" in input ? input : undefined;
  const signal = init.signal ?? whole?.signal;
  // The SDKs send text. A `Request` would copy it through a stream, which React Native lacks.
  const plain = !whole && typeof (init.body ?? "") === "string";
  const request = plain ? undefined : new Request(input, init);
  const fields: [string, string][] = [];
  (request?.headers ?? new Headers(init.headers)).forEach((value, name) =>
    fields.push([name, value]),
  );
  const body = request
    ? new Uint8Array(await request.arrayBuffer())
    : utf8((init.body ?? "") as string);
  const method = (request?.method ?? init.method ?? "GET").toUpperCase();
  return { method, target, fields, body, signal };
}
