/** Sends through `fetch`, with all turned off that a script can turn off. */

import { ConfigError } from "../errors.ts";
import type { OuterRequest, Reply, Transport } from "./transport.ts";

export type Fetch = (url: string, init: RequestInit) => Promise<Response>;

const UNSAFE =
  "this fetch cannot stream, and may keep cookies or follow redirects; in React Native, pass the " +
  "`fetch` of expo/fetch as the option `fetch`";

export function webTransport(given?: Fetch): Transport {
  const fetch: Fetch | undefined = given ?? globalThis.fetch;
  // React Native's own is the whatwg-fetch polyfill, which ignores the options below.
  if (!fetch || "polyfill" in fetch) throw new ConfigError(UNSAFE);

  const reply = async (
    { url, headers, body }: OuterRequest,
    signal: AbortSignal,
  ): Promise<Reply> => {
    const response = await fetch(url, {
      // Only the GET may not come from a cache. On a POST, that would also drop the preflight's.
      ...(body ? { method: "POST", body: body as BodyInit } : { cache: "no-store" }),
      headers: { ...headers, "accept-language": "*" },
      credentials: "omit",
      referrerPolicy: "no-referrer",
      redirect: "error",
      signal,
    });
    if (response.redirected || !("body" in response)) throw new ConfigError(UNSAFE);
    const reader = response.body?.getReader();
    return {
      status: response.status,
      // A browser posts again, unseen, when a connection that it reused closes before any reply.
      resent: true,
      header: (name) => response.headers.get(name) ?? "",
      read: async () => (await reader?.read())?.value,
    };
  };

  return {
    send(request) {
      const controller = new AbortController();
      return { reply: reply(request, controller.signal), close: () => controller.abort() };
    },
    expireIdle: () => undefined,
  };
}
