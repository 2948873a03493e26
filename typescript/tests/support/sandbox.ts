/** The real sandbox, in a Python process, behind a tap that plays the network or a hostile relay. */

import { spawn } from "node:child_process";
import { once } from "node:events";
import { createServer, request, type ServerResponse } from "node:http";
import type { AddressInfo } from "node:net";
import { createInterface } from "node:readline";
import { buffer } from "node:stream/consumers";
import { fileURLToPath } from "node:url";
import { afterAll, afterEach } from "vitest";

import { createFetch, type Options, type SealedFetch, type Store } from "../../src/node.ts";

export const ROOT = fileURLToPath(new URL("../../..", import.meta.url));
export const BASE = "https://underseal.invalid";

export interface Post {
  method: string;
  node: string;
  /** Whether it is chunked, and so no challenge. */
  sealed: boolean;
  rawHeaders: string[];
  body: Buffer;
  response: ServerResponse;
  /** Passes it on. `edit` gets each piece of the reply, and can cut the connection with nothing. */
  forward(edit?: (piece: Buffer) => Buffer | undefined): Promise<void>;
}

export interface Prompt {
  path: string;
  headers: Record<string, string>;
  body: string;
}

export function memoryStore(): Store & { records: Map<string, string> } {
  const records = new Map<string, string>();
  return {
    records,
    get: (name) => Promise.resolve(records.get(name)),
    swap: (name, expected, value) =>
      Promise.resolve(records.get(name) === expected && !!records.set(name, value)),
  };
}

export function chat(content = "Hello", more: object = {}) {
  return { model: "stand-in", messages: [{ role: "user" as const, content }], ...more };
}

export function post(fetch: SealedFetch, body: object = chat(), signal?: AbortSignal) {
  const init = { method: "POST", body: JSON.stringify(body), signal };
  return fetch(`${BASE}/v1/chat/completions`, init);
}

export class Rig {
  /** The service file, with the tap as its relay. */
  service = "";
  relay = "";
  apiKey: string | undefined;
  posts: Post[] = [];
  meddle: ((post: Post) => unknown) | undefined;
  #upstream = "";
  readonly #clients: SealedFetch[] = [];
  readonly #python = spawn(
    `${ROOT}.venv/bin/python`,
    [`${ROOT}typescript/tests/support/sandboxes.py`],
    {
      env: { ...process.env, PYTHONPATH: `${ROOT}tests` },
      stdio: ["pipe", "pipe", "inherit"],
    },
  );
  readonly #lines = createInterface(this.#python.stdout)[Symbol.asyncIterator]();
  readonly #tap = createServer((incoming, response) => {
    const { method = "", url = "", headers, rawHeaders } = incoming;
    const handle = (body: Buffer) => {
      const forward: Post["forward"] = (edit = (piece) => piece) =>
        new Promise((resolve) => {
          const onward = request(
            this.#upstream + url,
            { method, headers, agent: false },
            (reply) => {
              response.writeHead(reply.statusCode!, { ...reply.headers, connection: "keep-alive" });
              reply.on("data", (piece: Buffer) => {
                const edited = edit(piece);
                if (edited) response.write(edited);
                else response.destroy();
              });
              reply.on("end", () => response.end()).on("error", () => response.destroy());
            },
          );
          response.on("close", () => (onward.destroy(), resolve()));
          onward.on("error", () => response.destroy()).end(body);
        });
      const sealed = headers["content-type"] === "message/ohttp-chunked-req";
      const post = { method, node: url.slice(1), sealed, rawHeaders, body, response, forward };
      this.posts.push(post);
      if (!this.meddle?.(post)) void forward();
    };
    buffer(incoming).then(handle, () => undefined);
  });

  constructor() {
    afterEach(() => {
      for (const client of this.#clients.splice(0)) client.close();
      [this.meddle, this.posts] = [undefined, []];
    });
    afterAll(async () => {
      this.#tap.close().closeAllConnections();
      this.#python.stdin.end();
      await once(this.#python, "exit");
    });
  }

  /** The requests under an attested key. */
  get sealed(): Post[] {
    return this.posts.filter((post) => post.sealed && post.body[0] !== 0);
  }

  /** Meddles with the next chunked request alone. */
  once(meddle: (post: Post) => unknown): void {
    this.meddle = (post) => post.sealed && ((this.meddle = undefined), meddle(post), true);
  }

  async call<T = unknown>(...call: unknown[]): Promise<T> {
    this.#python.stdin.write(`${JSON.stringify(call)}\n`);
    return JSON.parse((await this.#lines.next()).value as string) as T;
  }

  /** Replaces the sandbox. It takes the options of Python's `Sandbox`. */
  async up(options: object = {}): Promise<void> {
    if (!this.#tap.listening) await once(this.#tap.listen(0, "127.0.0.1"), "listening");
    this.relay = `http://127.0.0.1:${(this.#tap.address() as AddressInfo).port}`;
    const { service, apiKey } = await this.call<{ service: string; apiKey?: string }>(
      "up",
      options,
    );
    this.#upstream = /^relay = "(.*?)\/?"/m.exec(service)![1]!;
    [this.service, this.apiKey] = [
      service.replace(this.#upstream, this.relay),
      apiKey ?? undefined,
    ];
  }

  /** What the model has been asked since the last call. */
  prompts(party = "model"): Promise<Prompt[]> {
    return this.call("prompts", party);
  }

  client(options: Options = {}, service = this.service): SealedFetch {
    const client = createFetch(service, { store: memoryStore(), apiKey: this.apiKey, ...options });
    this.#clients.push(client);
    return client;
  }
}

/** Answers in the clear, as a relay can. */
export function refuse({ response }: Post, status: number, headers: object = {}, body = "") {
  return response.writeHead(status, { ...headers }).end(body);
}
