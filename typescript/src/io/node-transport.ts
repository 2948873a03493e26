/**
 * Sends through Node's own HTTP client, with the fields of the Python client and no others.
 * Node's `fetch` adds five, and resumes TLS sessions, which links one connection to the last.
 */

import http, { type ClientRequest, type IncomingMessage } from "node:http";
import https from "node:https";

import { CONNECT_TIMEOUT } from "../generated/session.ts";
import { join } from "../ohttp/buffers.ts";
import { proxyFor, Tunnels } from "./node-proxy.ts";
import {
  CannotConnect,
  type Exchange,
  type OuterRequest,
  type Reply,
  type Transport,
} from "./transport.ts";

const IDLE_CONNECTION = 5000; // Milliseconds.

function agentFor({ protocol, origin }: URL): http.Agent {
  const settings = { keepAlive: true, timeout: IDLE_CONNECTION };
  if (protocol === "http:") return new http.Agent(settings);
  // Set here, so that NODE_TLS_REJECT_UNAUTHORIZED cannot turn the check off.
  const secure = { ...settings, maxCachedSessions: 0, rejectUnauthorized: true };
  const proxy = proxyFor(origin);
  return proxy ? new Tunnels(proxy, secure) : new https.Agent(secure);
}

export function nodeTransport(): Transport {
  const agents = new Map<string, http.Agent>(); // By origin.

  function expireIdle(): void {
    for (const agent of agents.values()) {
      for (const socket of Object.values(agent.freeSockets).flat()) socket?.destroy();
    }
  }

  function send({ url, headers, body }: OuterRequest, background: boolean): Exchange {
    const target = new URL(url);
    const client = target.protocol === "https:" ? https : http;
    const agent = agents.get(target.origin) ?? agentFor(target);
    agents.set(target.origin, agent);
    const length = body && { "content-length": String(body.length) };
    const fields = { host: target.host, ...headers, ...length };
    let [closed, request] = [false, undefined as ClientRequest | undefined];

    const attempt = (resent: boolean) =>
      new Promise<Reply>((resolve, reject) => {
        const method = body ? "POST" : "GET";
        const sent = (request = client.request(target, { method, agent, headers: fields }));
        let [connected, answered] = [false, false];
        sent.removeHeader("connection");
        sent.on("socket", (socket) => {
          if (background) socket.unref();
          if ((connected = sent.reusedSocket)) return;
          const giveUp = () => sent.destroy(new Error("connecting took too long"));
          const timer = setTimeout(giveUp, 1000 * CONNECT_TIMEOUT).unref();
          socket.once("close", () => clearTimeout(timer));
          socket.once(client === https ? "secureConnect" : "connect", () => {
            connected = true;
            clearTimeout(timer);
          });
        });
        sent.on("response", (response) => {
          answered = true;
          resolve(replyOf(response, resent));
        });
        sent.on("error", (error: NodeJS.ErrnoException) => {
          if (answered) return;
          const refused = !!(sent.socket as { authorizationError?: unknown } | null)
            ?.authorizationError;
          if (!connected) return reject(new CannotConnect(error.code ?? error.message, refused));
          if (!sent.reusedSocket || resent || closed) return reject(error);
          expireIdle(); // The relay may have closed it just as it was taken, and the others too.
          resolve(attempt(true));
        });
        sent.end(body);
      });

    const close = () => {
      closed = true;
      request?.destroy(); // This leaves alone a connection that has gone back to its pool.
    };
    return { reply: attempt(false), close };
  }

  return { send, expireIdle };
}

/** Unlike the stream's own iterator, this gives out what came before the connection was cut. */
function replyOf(response: IncomingMessage, resent: boolean): Reply {
  const pieces: Uint8Array[] = [];
  let [closed, wake] = [false, (): void => undefined];
  response.on("data", (piece: Uint8Array) => {
    // A plain array, since a Buffer's `slice` does not copy.
    if (pieces.push(new Uint8Array(piece.buffer, piece.byteOffset, piece.length)) > 16) {
      response.pause();
    }
    wake();
  });
  response.on("error", () => undefined);
  response.on("close", () => ((closed = true), wake()));
  return {
    status: response.statusCode ?? 0,
    resent,
    header: (name) => String(response.headers[name] ?? ""),
    async read() {
      if (!pieces.length && !closed) {
        await new Promise<void>((resolve) => ((wake = resolve), response.resume()));
      }
      if (pieces.length) return join(pieces.splice(0));
      if (!response.readableEnded) throw new Error("the connection was cut");
      return undefined;
    },
  };
}
