/**
 * Reads and writes JSON as the Python client does. `JSON.parse` alone would round numbers and move
 * keys such as "2" to the front, so the app's own JSON would change and the client would show.
 */

import { Refusal } from "../errors.ts";
import { grouped } from "../formats/bytes.ts";
import { LIMITS } from "../generated/table.ts";

/** A number, as it is written. */
export class Num {
  readonly text: string;

  constructor(text: string) {
    this.text = text === "-0" ? "0" : text;
  }

  get whole(): boolean {
    return !/[.eE]/.test(this.text);
  }
}

export type Members = Map<string, Json>;
export type Json = null | boolean | string | Num | Json[] | Members | Upload;

/** A form's file. It is no JSON, but passes through the same rules. */
export interface Upload {
  readonly content: Uint8Array;
  readonly extension: string | undefined;
}

const SCALAR = /true|false|null|-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?/y;
const WORDS = new Map([true, false, null].map((word) => [String(word), word]));
const LONE_SURROGATE = /[\ud800-\udfff]/gu;
const ESCAPE = /\\(?:ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(ud[89a-f][0-9a-f]{2})|.)/gi;

/** Decodes a JSON object. The last of duplicate keys counts, and bad UTF-8 is refused. */
export function read(body: Uint8Array | string): Members {
  let document;
  try {
    const text =
      typeof body === "string" ? body : new TextDecoder("utf-8", { fatal: true }).decode(body);
    checkLimits(text);
    document = parse(text);
  } catch (error) {
    if (error instanceof Refusal) throw error;
    throw new Refusal(400, "invalid_json", "the request is not valid JSON in UTF-8");
  }
  if (document instanceof Map) return document;
  throw new Refusal(400, "invalid_json", "the request must be a JSON object");
}

export function write(value: Json): string {
  if (value instanceof Num) return value.text;
  if (Array.isArray(value)) return `[${value.map(write).join()}]`;
  if (!(value instanceof Map)) return JSON.stringify(value);
  const members = [];
  for (const [name, item] of value) members.push(`${JSON.stringify(name)}:${write(item)}`);
  return `{${members.join()}}`;
}

/** Returns JSON without its white space. Other text, and JSON too deep to read, is unchanged. */
export function compact(text: string): string {
  try {
    if (text.split(/[[{]/, LIMITS.max_depth + 2).length > LIMITS.max_depth + 1) checkLimits(text);
    JSON.parse(text);
  } catch {
    return text;
  }
  let out = "";
  for (let at = 0; at < text.length;) {
    const found = text.indexOf('"', at);
    const start = found < 0 ? text.length : found;
    out += text.slice(at, start).replace(/\s+/g, "");
    out += text.slice(start, (at = pastString(text, start)));
  }
  if (!/\\ud[89a-f]/i.test(out)) return out;
  return out.replace(ESCAPE, (escape, lone) => (lone ? "\\ufffd" : escape));
}

/** Writes a double in its shortest form, with the choice of notation that Python's side makes. */
export function float(real: number): Num {
  const scientific = real.toExponential();
  const power = Number(scientific.split("e")[1]);
  if (power < -5 || power > 15) return new Num(scientific.replace("+", ""));
  const plain = Object.is(real, -0) ? "-0" : String(real);
  return new Num(Number.isInteger(real) ? `${plain}.0` : plain);
}

/** Compares with a plain value as Python does: 0 equals false, and 1 equals true. */
export function equals(value: Json | undefined, plain: unknown): boolean {
  if (value instanceof Num || typeof value === "boolean") {
    const counts = typeof plain === "number" || typeof plain === "boolean";
    return counts && String(Number(plain)) === (value instanceof Num ? value.text : `${+value}`);
  }
  if (!(Array.isArray(value) || value instanceof Map)) return value === plain;
  if (typeof plain !== "object" || !plain) return false;
  const entries = Object.entries(plain);
  if (Array.isArray(value) !== Array.isArray(plain)) return false;
  if (entries.length !== (Array.isArray(value) ? value.length : value.size)) return false;
  return entries.every(([at, item]) =>
    equals(Array.isArray(value) ? value[Number(at)] : value.get(at), item),
  );
}

export function isEmpty(value: Json | undefined): boolean {
  return [undefined, null, "", false, [], {}].some((empty) => equals(value, empty));
}

/** Returns a member of what may be an object, with null for none. */
export function member(holder: Json | undefined, name: string): Json {
  return (holder instanceof Map ? holder.get(name) : null) ?? null;
}

/** Returns the offset after the string that starts at `start`, or the end if it never closes. */
function pastString(text: string, start: number): number {
  for (let at = start; (at = text.indexOf('"', at + 1)) >= 0;) {
    let before = at;
    while (text[before - 1] === "\\") before--;
    if ((at - before) % 2 === 0) return at + 1;
  }
  return text.length;
}

/** Measures the brackets, commas and digits outside strings, before any object is built. */
function checkLimits(text: string): void {
  let [begun, closed, depth, deepest, digits, longest] = [0, 0, 0, 0, 0, 0];
  for (let at = 0; at < text.length; at++) {
    const mark = text[at]!;
    if (mark === '"') at = pastString(text, at) - 1;
    else if (mark >= "0" && mark <= "9") longest = Math.max(longest, ++digits);
    else if (mark === "," || mark === "[" || mark === "{") {
      begun++;
      digits = 0;
      if (mark !== ",") depth++;
    } else if (mark === "]" || mark === "}") {
      closed++;
      digits = 0;
      deepest = Math.max(deepest, depth--);
    }
  }
  const { max_digits, max_values, max_depth } = LIMITS;
  if (longest > max_digits) {
    throw new Refusal(413, "too_large", `a number has more than ${max_digits} digits`);
  }
  if (Math.max(begun, closed) > max_values) {
    const message = `the request has more than ${grouped(max_values)} JSON values`;
    throw new Refusal(413, "too_large", message);
  }
  if (deepest > max_depth) {
    throw new Refusal(400, "too_deep", `the request nests more than ${max_depth} levels deep`);
  }
}

/** Throws on anything but one JSON value. Half of a surrogate pair becomes U+FFFD. */
export function parse(text: string): Json {
  let at = 0;

  function peek(): string | undefined {
    while (text[at] === " " || text[at] === "\n" || text[at] === "\r" || text[at] === "\t") at++;
    return text[at];
  }

  function take(mark: string): boolean {
    return peek() === mark && ++at > 0;
  }

  function expect(found: unknown): asserts found {
    if (!found) throw new SyntaxError("not JSON");
  }

  function string(): string {
    expect(peek() === '"');
    const quoted = text.slice(at, (at = pastString(text, at)));
    const value = JSON.parse(quoted) as string;
    return quoted.includes("\\u") ? value.replace(LONE_SURROGATE, "\ufffd") : value;
  }

  function until(end: string, item: () => void): void {
    if (take(end)) return;
    do item();
    while (take(","));
    expect(take(end));
  }

  function value(): Json {
    if (peek() === '"') return string();
    if (take("[")) {
      const items: Json[] = [];
      until("]", () => items.push(value()));
      return items;
    }
    if (take("{")) {
      const members: Members = new Map();
      until("}", () => {
        const name = string();
        expect(take(":"));
        members.set(name, value());
      });
      return members;
    }
    SCALAR.lastIndex = at;
    const word = SCALAR.exec(text)?.[0];
    expect(word);
    at += word.length;
    const known = WORDS.get(word);
    return known === undefined ? new Num(word) : known;
  }

  const whole = value();
  expect(peek() === undefined);
  return whole;
}
