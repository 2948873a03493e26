/** Typed records, held to the schemas in generated/records.ts as strictly as msgspec does. */

import { base64 } from "@scure/base";

import { FormatError } from "../errors.ts";
import { excerpt, parsing, text, utf8 } from "./bytes.ts";

interface Bounds {
  min?: number;
  max?: number;
}

interface RecordShape {
  is: "record";
  fields: Record<string, Shape>;
  tag?: string; // The field that tells the records of a union apart.
  defaults?: Record<string, unknown>;
  optional?: string[];
  array?: true; // The fields stand in order, without their names.
  open?: true; // Unknown fields are ignored, as in a vendor's document.
}

type Shape =
  | { is: "any" | "bool" | "null" }
  | ({ is: "int" | "float" | "bytes" } & Bounds)
  | { is: "str"; pattern?: RegExp }
  | { is: "enum"; values: unknown[] }
  | ({ is: "list"; item: Shape } & Bounds)
  | { is: "tuple"; items: Shape[] }
  | ({ is: "map"; key: Shape; item: Shape } & Bounds)
  | { is: "union"; of: Shape[] }
  | RecordShape;

export type Schema<T> = Shape & { readonly type?: T };

/** JSON writes integers as numbers and bytes as base64, TOML has bigints, MessagePack bytes. */
export type Dialect = "json" | "toml" | "msgpack";

/** A value breaks its schema. `place` is a path like `log.max_age`. */
export class Mismatch extends Error {
  place = "";
}

// `JSON.parse` reads 1.0 as 1. Such a number is wrapped first, under a key that no text can hold.
const FLOAT = "\ud800";
const TOKEN = /"[^"\\]*(?:\\.[^"\\]*)*"|-?\d[\d.eE+-]*/g;
const ESCAPE = /\\(?:ud[89ab]..\\ud[c-f]..|(ud[89a-f]..)|.)/gi;

/** Parses JSON for `convert`. */
export function parseJson(data: Uint8Array, what: string): unknown {
  const source = text(data, what);
  return parsing(what, () => {
    const plain: unknown = JSON.parse(source);
    for (const [, lone] of source.matchAll(ESCAPE)) {
      if (lone) throw new Mismatch("it holds half of a surrogate pair");
    }
    const marked = source.replace(TOKEN, (token) =>
      /^-?\d+[.eE]/.test(token) ? `{"\\ud800":${token}}` : token,
    );
    return marked.length === source.length ? plain : (JSON.parse(marked) as unknown);
  });
}

export function fromJson<T>(data: Uint8Array, schema: Schema<T>, what: string): T {
  return fromParsed(parseJson(data, what), schema, what);
}

export function fromParsed<T>(parsed: unknown, schema: Schema<T>, what: string): T {
  try {
    return convert(parsed, schema, "json");
  } catch (error) {
    if (!(error instanceof Mismatch)) throw error;
    const place = error.place && ` at ${error.place}`;
    throw new FormatError(`${what} is malformed: '${excerpt(error.message + place)}'`);
  }
}

export function toJson<T>(value: T, schema: Schema<T>): Uint8Array {
  return utf8(JSON.stringify(plain(value, schema)));
}

/** Returns a parsed value as the schema's type, with its defaults, or throws a `Mismatch`. */
export function convert<T>(parsed: unknown, schema: Schema<T>, dialect: Dialect): T {
  function under(step: string | number, value: unknown, shape: Shape): unknown {
    try {
      return read(value, shape);
    } catch (error) {
      if (error instanceof Mismatch) {
        const rest = /^\[|^$/.test(error.place) ? error.place : `.${error.place}`;
        error.place = (typeof step === "number" ? `[${step}]` : step) + rest;
      }
      throw error;
    }
  }

  function kindOf(value: unknown): string {
    if (value === null) return "null";
    if (Array.isArray(value)) return "list";
    if (value instanceof Uint8Array) return "bytes";
    if (value instanceof Date) return "date";
    if (typeof value === "object") return dialect === "json" && FLOAT in value ? "float" : "map";
    if (typeof value === "number") return dialect === "toml" ? "float" : "int";
    return typeof value === "bigint" ? "int" : typeof value === "string" ? "str" : "bool";
  }

  function fits(value: unknown, shape: Shape): boolean {
    const kind = kindOf(value);
    if (shape.is === "record") return kind === (shape.array ? "list" : "map");
    if (shape.is === "bytes") return kind === (dialect === "msgpack" ? "bytes" : "str");
    if (shape.is === "enum") return kind === (typeof shape.values[0] === "string" ? "str" : "int");
    if (shape.is === "float" && kind === "int") return true;
    return shape.is === "any" || kind === (shape.is === "tuple" ? "list" : shape.is);
  }

  function read(value: unknown, shape: Shape): unknown {
    if (shape.is === "union") {
      const fitting = shape.of.filter((each) => fits(value, each));
      return read(value, tagged(value, fitting) ?? fitting[0] ?? shape.of[0]!);
    }
    if (!fits(value, shape)) throw new Mismatch(`expected ${shape.is}, got ${kindOf(value)}`);
    switch (shape.is) {
      case "float":
        return within(Number((value as Record<string, number>)[FLOAT] ?? value), shape, "a value");
      case "int":
        if (!Number.isSafeInteger(Number(value))) throw new Mismatch("the number is too large");
        return within(Number(value), shape, "a value");
      case "str":
        if (shape.pattern && !shape.pattern.test(value as string)) {
          throw new Mismatch(`expected text that matches ${shape.pattern.source}`);
        }
        return value;
      case "enum": {
        const found = typeof value === "bigint" ? Number(value) : value;
        if (!shape.values.includes(found)) {
          throw new Mismatch(`expected ${shape.values.join(" or ")}`);
        }
        return found;
      }
      case "bytes": {
        const bytes = typeof value === "string" ? fromBase64(value) : (value as Uint8Array);
        within(bytes.length, shape, "a length");
        return bytes;
      }
      case "list":
        within((value as unknown[]).length, shape, "a length");
        return (value as unknown[]).map((item, at) => under(at, item, shape.item));
      case "tuple":
        exactly(value, shape.items.length);
        return shape.items.map((item, at) => under(at, (value as unknown[])[at], item));
      case "map": {
        const entries = Object.entries(value as object);
        within(entries.length, shape, "a length");
        return new Map(
          entries.map(([key, item]) => [under(key, key, shape.key), under(key, item, shape.item)]),
        );
      }
      case "record":
        return record(value, shape);
      default:
        return value;
    }
  }

  function record(value: unknown, shape: RecordShape): object {
    const names = Object.keys(shape.fields);
    if (shape.array) exactly(value, names.length);
    const given = new Map<string, unknown>(
      shape.array
        ? names.map((name, at) => [name, (value as unknown[])[at]])
        : Object.entries(value as object),
    );
    for (const name of shape.open ? [] : given.keys()) {
      if (!names.includes(name)) throw new Mismatch(`unknown field ${name}`);
    }
    const result: Record<string, unknown> = {};
    for (const [name, field] of Object.entries(shape.fields)) {
      const fallback = shape.defaults?.[name];
      if (given.has(name)) result[name] = under(name, given.get(name), field);
      else if (fallback !== undefined) result[name] = convert(fallback, field, "json");
      else if (!shape.optional?.includes(name)) throw new Mismatch(`missing field ${name}`);
    }
    return result;
  }

  return read(parsed, schema) as T;
}

/** The record, among a union's members, whose tag the value has. */
function tagged(value: unknown, shapes: Shape[]): Shape | undefined {
  return shapes.find((shape) => {
    if (shape.is !== "record" || !shape.tag) return false;
    const tag = shape.fields[shape.tag];
    return tag?.is === "enum" && tag.values[0] === (value as Record<string, unknown>)[shape.tag];
  });
}

function within(found: number, { min = -Infinity, max = Infinity }: Bounds, what: string): number {
  if (found < min) throw new Mismatch(`expected ${what} of at least ${min}`);
  if (found > max) throw new Mismatch(`expected ${what} of at most ${max}`);
  return found;
}

function exactly(list: unknown, length: number): void {
  within((list as unknown[]).length, { min: length, max: length }, "a length");
}

function fromBase64(encoded: string): Uint8Array {
  try {
    return base64.decode(encoded);
  } catch {
    throw new Mismatch("expected base64");
  }
}

/** A typed value in JSON's own types. */
function plain(value: unknown, shape: Shape): unknown {
  if (value instanceof Uint8Array) return base64.encode(value);
  if (typeof value !== "object" || value === null) return value;
  switch (shape.is) {
    case "union": {
      const wanted = Array.isArray(value) ? /list|tuple/ : /record|map/;
      const fitting = shape.of.filter((each) => wanted.test(each.is));
      return plain(value, tagged(value, fitting) ?? fitting[0]!);
    }
    case "list":
      return (value as unknown[]).map((item) => plain(item, shape.item));
    case "tuple":
      return shape.items.map((item, at) => plain((value as unknown[])[at], item));
    case "map": {
      const entries = [...(value as Map<string, unknown>)];
      return Object.fromEntries(entries.map(([key, item]) => [key, plain(item, shape.item)]));
    }
    case "record": {
      const entries = Object.entries(shape.fields).map(
        ([name, field]) => [name, plain((value as Record<string, unknown>)[name], field)] as const,
      );
      return shape.array ? entries.map(([, item]) => item) : Object.fromEntries(entries);
    }
    default:
      return value;
  }
}
