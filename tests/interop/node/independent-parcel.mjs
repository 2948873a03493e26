// Opens the parcel of docs/protocol.md, for independent.mjs.
import { inflateSync } from "node:zlib";
import { demand, sha256 } from "./independent-checks.mjs";

// The types of MessagePack that records use.
function decode(data) {
  let at = 0;
  const take = (size) => data.subarray(at, (at += size));
  const number = (size) => take(size).readUIntBE(0, size);
  const array = (length) => Array.from({ length }, next);
  const map = (length) => Object.fromEntries(Array.from({ length }, () => array(2)));
  function next() {
    const type = number(1);
    if (type < 0x80) return type;
    if (type < 0x90) return map(type - 0x80);
    if (type < 0xa0) return array(type - 0x90);
    if (type < 0xc0) return take(type - 0xa0).toString();
    if (type === 0xc0) return null;
    if (type >= 0xc4 && type <= 0xc6) return take(number(1 << (type - 0xc4)));
    if (type >= 0xcc && type <= 0xce) return number(1 << (type - 0xcc));
    if (type >= 0xd9 && type <= 0xdb) return take(number(1 << (type - 0xd9))).toString();
    if (type === 0xdc || type === 0xdd) return array(number(2 << (type - 0xdc)));
    demand(type === 0xde || type === 0xdf, "an unknown type");
    return map(number(2 << (type - 0xde)));
  }
  return next();
}

export function unpack(parcel) {
  const { parts, evidence } = decode(inflateSync(parcel, { maxOutputLength: 4 << 20 }));
  const byDigest = new Map(parts.map((part) => [sha256(part).toString("hex"), part]));
  function putBack(holder, keys = Object.keys(holder)) {
    for (const key of keys.filter((each) => holder[each])) {
      const part = byDigest.get(holder[key].toString());
      demand(part, "a part is missing");
      holder[key] = typeof holder[key] === "string" ? part.toString() : part;
    }
  }
  const machines = [evidence.gpu, ...Object.values(evidence.backends)].filter(Boolean);
  for (const quote of [evidence.quote, ...machines.map((each) => each.boot_quote)]) {
    putBack(quote, ["collateral", "ask", "ark", "crl"]);
  }
  for (const chain of machines.flatMap(({ token }) => Object.values(token?.chains ?? {}))) {
    putBack(chain, Object.keys(chain).slice(1));
  }
  putBack(evidence.log, ["manifest", "roster"]);
  putBack(evidence.log.tiles);
  return evidence;
}
