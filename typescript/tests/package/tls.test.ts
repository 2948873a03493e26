/** Node's connections to a relay over TLS, straight or through a proxy. */

import { execFile, execFileSync } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, readFileSync, rmSync } from "node:fs";
import { createServer, type IncomingMessage } from "node:http";
import { type AddressInfo, connect, type Server } from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { type Duplex, pipeline } from "node:stream";
import tls from "node:tls";
import { promisify } from "node:util";
import { afterEach, beforeAll, expect, test } from "vitest";

import { BASE, chat, Rig } from "../support/sandbox.ts";

const rig = new Rig();
const folder = mkdtempSync(join(tmpdir(), "underseal-"));
const PEM = join(folder, "relay.pem");
const APP = `import { createFetch } from "underseal";
  const sealed = createFetch(process.argv[1], { allowSimulated: true });
  const init = { method: "POST", body: '${JSON.stringify(chat())}' };
  console.log(await (await sealed("${BASE}/v1/chat/completions", init)).text());`;

const [asked, resumed] = [[] as IncomingMessage[], [] as boolean[]];
let front: Server, proxy: Server;
const portOf = (server: Server) => (server.address() as AddressInfo).port;
const splice = (socket: Duplex, port: number) =>
  pipeline(socket, connect(port, "127.0.0.1"), socket, () => undefined);

beforeAll(async () => {
  const request = "req -x509 -newkey ed25519 -nodes -subj /CN=relay -addext".split(" ");
  const names = "subjectAltName=DNS:relay.invalid,IP:127.0.0.1";
  execFileSync("openssl", [...request, names, "-keyout", PEM, "-out", PEM], { stdio: "pipe" });
  await rig.up({ platform: "snp" });
  front = tls.createServer({ key: readFileSync(PEM), cert: readFileSync(PEM) }, (socket) => {
    resumed.push(socket.isSessionReused());
    splice(socket, Number(new URL(rig.relay).port));
  });
  proxy = createServer().on("connect", (request: IncomingMessage, socket: Duplex) => {
    asked.push(request);
    socket.write("HTTP/1.1 200 OK\r\n\r\n");
    splice(socket, portOf(front));
  });
  await Promise.all([front, proxy].map((each) => once(each.listen(0, "127.0.0.1"), "listening")));
  return () => (front.close(), proxy.close(), rmSync(folder, { recursive: true }));
});
afterEach(() => void (asked.length = resumed.length = 0));

async function ask(host: string, settings: Record<string, string>): Promise<string> {
  const words = [
    "--input-type=module",
    "-e",
    APP,
    rig.service.replace(rig.relay, `https://${host}`),
  ];
  const env = { UNDERSEAL_STATE_DIR: folder, NODE_EXTRA_CA_CERTS: PEM, ...settings };
  return (await promisify(execFile)(process.execPath, words, { env, cwd: import.meta.dirname }))
    .stdout;
}

test("no TLS session is resumed, and loopback never goes through a proxy", async () => {
  rig.meddle = (post) => void post.response.on("finish", () => post.response.req.socket.end());
  const HTTPS_PROXY = `http://127.0.0.1:${portOf(proxy)}`;
  expect(await ask(`127.0.0.1:${portOf(front)}`, { HTTPS_PROXY })).toContain("You said: Hello");
  expect([resumed.length > 1, resumed.includes(true), asked]).toEqual([true, false, []]);
});

test("the proxy of the environment carries a prompt", async () => {
  const https_proxy = `me:p%40ss@127.0.0.1:${portOf(proxy)}`;
  expect(await ask("relay.invalid", { https_proxy })).toContain("You said: Hello");
  const [{ url, headers }] = asked as [IncomingMessage];
  expect([url, headers["proxy-authorization"]]).toEqual([
    "relay.invalid:443",
    `Basic ${btoa("me:p@ss")}`,
  ]);
});

test("no setting turns off the check of the relay's certificate", async () => {
  const HTTPS_PROXY = `http://127.0.0.1:${portOf(proxy)}`;
  const said = await ask("other.invalid", { HTTPS_PROXY, NODE_TLS_REJECT_UNAUTHORIZED: "0" });
  expect([said.includes("ERR_TLS_CERT_ALTNAME_INVALID"), rig.posts]).toEqual([true, []]);
});

test("a SOCKS proxy is refused, and its password is not shown", async () => {
  const said = await ask("relay.invalid", {
    ALL_PROXY: `socks5://me:secret@127.0.0.1:${portOf(proxy)}`,
  });
  expect([said.includes("for SOCKS"), said.includes("secret")]).toEqual([true, false]);
});
