/** The rule for every address that Underseal calls: HTTPS, except on loopback. */

import { ConfigError } from "../errors.ts";

// Stricter than `URL`, which forgives white space and backslashes, and reads 0x7f.1 as an address.
const ADDRESS = /^https?:\/\/(\[[0-9a-f:.]+\]|[^/:@[\]]+)(?::(\d*))?(?:\/|$)/i;
const LOOPBACK = /^(localhost|\[::1\]|127(\.(25[0-5]|(2[0-4]|1\d|[1-9])?\d)){3})$/i;

export function isLoopback(url: string): boolean {
  return LOOPBACK.test(ADDRESS.exec(url)?.[1] ?? "");
}

export function requireHttps(url: string, what: string): void {
  const match = ADDRESS.exec(url);
  const port = Number(match?.[2] || 443);
  if (!match || /[^!-~]|[\\?#]/.test(url) || port < 1 || port > 65535) {
    throw new ConfigError(
      `${what} must be an address like https://host[:port][/path], with no user name or password`,
    );
  }
  if (!/^https/i.test(url) && !isLoopback(url)) {
    throw new ConfigError(`${what} must start with https://; plain http is for loopback only`);
  }
}
