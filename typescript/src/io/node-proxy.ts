/** HTTPS through the proxy that the environment names, as in the Python client. */

import http from "node:http";
import https from "node:https";
import { unescape } from "node:querystring";
import type { Duplex } from "node:stream";
import { base64 } from "@scure/base";
import { getProxyForUrl } from "proxy-from-env";

import { ConfigError } from "../errors.ts";
import { utf8 } from "../formats/bytes.ts";
import { isLoopback } from "../formats/urls.ts";
import { CONNECT_TIMEOUT } from "../generated/session.ts";

/** Returns the proxy for an address. One that cannot be used is refused, and never passed by. */
export function proxyFor(url: string): URL | undefined {
  const named = isLoopback(url) ? "" : getProxyForUrl(url);
  if (!named) return undefined;
  // The library gives a bare `host:port` the scheme of `url`, where other programs take http.
  const spelled = Object.values(process.env).includes(named)
    ? named
    : named.replace("https:", "http:");
  if (/^https?:/i.test(spelled) && URL.canParse(spelled)) return new URL(spelled);
  // Its address is not shown, since it can hold a password.
  throw new ConfigError(
    "HTTPS_PROXY or ALL_PROXY must be an http or https address; for SOCKS, pass the option `fetch`",
  );
}

/** Opens each connection with CONNECT, so TLS still ends at the relay or the issuer. */
export class Tunnels extends https.Agent {
  readonly #proxy: URL;

  constructor(proxy: URL, settings: https.AgentOptions) {
    super(settings);
    this.#proxy = proxy;
  }

  override createConnection(
    options: https.RequestOptions,
    done?: (error: Error | null, socket: Duplex) => void,
  ): undefined {
    const { origin, protocol, username, password } = this.#proxy;
    const path = `${options.host?.includes(":") ? `[${options.host}]` : options.host}:${options.port}`;
    const user = base64.encode(utf8(unescape(`${username}:${password}`)));
    const headers = { host: path, ...(username && { "proxy-authorization": `Basic ${user}` }) };
    const settings = { method: "CONNECT", path, headers, agent: false, rejectUnauthorized: true };
    const request = (protocol === "https:" ? https : http).request(origin, settings);
    const fail = (why: string) => done?.(new Error(`the proxy ${why}`), undefined as never);
    const timer = setTimeout(() => request.destroy(), 1000 * CONNECT_TIMEOUT).unref();
    request.on("error", (error: NodeJS.ErrnoException) => fail(`failed with ${error.code}`));
    request.on("connect", ({ statusCode }, socket) => {
      clearTimeout(timer);
      if (statusCode === 200)
        return done?.(null, super.createConnection({ ...options, socket } as object)!);
      socket.destroy();
      fail(`answered ${statusCode}`);
    });
    request.end();
  }
}
