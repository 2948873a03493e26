/** Applies the request table's rules. */

import { grouped } from "../formats/bytes.ts";
import { compact, equals, float, isEmpty, member, Num } from "./json.ts";
import type { Json, Members } from "./json.ts";
import { own, type Rule } from "./table.ts";

/** The place of each thing that was dropped, innermost name first. */
export type Dropped = string[][];
type Of<Tag> = Extract<Rule, { rule: Tag }>;

/** Says why a value breaks its rule. It gathers the value's place, innermost step first. */
export class Unfit extends Error {
  readonly code: string;
  readonly place: (string | number)[];

  constructor(reason: string, code = "invalid_field", ...place: string[]) {
    super(reason);
    this.code = code;
    this.place = place;
  }
}

export const DROP: Rule = { rule: "drop" };
const TEXT: Rule = { rule: "text" };
const TOKENS: Rule = { rule: "tokens" };

/** Returns what to send in place of a value, or `undefined` for nothing. Throws `Unfit`. */
export function apply(rule: Rule, value: Json, dropped: Dropped): Json | undefined {
  switch (rule.rule) {
    case "data":
      return value;
    case "drop":
      return undefined;
    case "text":
      return text(value);
    case "flag":
      if (typeof value !== "boolean") throw new Unfit("must be true or false");
      return value;
    case "number":
      return number(value);
    case "integer":
      return integer(rule, value);
    case "tokens":
      if (Array.isArray(value) && value.every(isWhole)) return value;
      throw new Unfit("must be a list of token numbers");
    case "prompts":
      if (!Array.isArray(value)) return text(value);
      if (isWhole(value[0])) return apply(TOKENS, value, dropped);
      return each(Array.isArray(value[0]) ? TOKENS : TEXT, value, dropped);
    case "media":
      return media(rule, text(value));
    case "file_name": {
      const extension = /\.([^.]*)$/.exec(text(value))?.[1]?.toLowerCase() ?? "";
      return rule.extensions.includes(extension) ? `file.${extension}` : "file";
    }
    case "refuse":
      if (["", [], ...rule.harmless].some((plain) => equals(value, plain))) return undefined;
      throw new Unfit(`is refused: ${rule.reason}; ${rule.advice}`, "unsupported_field");
    case "each":
      if (Array.isArray(value)) return each(rule.item, value, dropped);
      if (rule.lone) return apply(rule.item, value, dropped);
      throw new Unfit("must be a list");
    case "text_or":
      return apply(typeof value === "string" ? rule.string : rule.longer, value, dropped);
    case "shape":
      return shape((name) => own(rule.rules, name) ?? rule.others, rule.nullable, value, dropped);
    case "by_type":
      return byType(rule, value, dropped);
    case "usual": {
      const kept = apply(rule.inner, value, dropped);
      return rule.assumed.some((plain) => equals(kept, plain)) ? undefined : kept;
    }
    case "plain":
      if (typeof value === "string") return value;
      return plain(rule, apply(rule.inner, value, dropped) as Json[]);
    case "filled":
      for (const [name, usual] of Object.entries(rule.defaults)) {
        if (value instanceof Map && member(value, name) === null) {
          value = new Map(value).set(name, usual);
        }
      }
      return apply(rule.inner, value, dropped);
    case "user_turn":
      return apply(rule.inner, typeof value === "string" ? userTurn(value) : value, dropped);
    case "arguments": {
      const kept = apply(rule.inner, value, dropped);
      return typeof kept === "string" ? compact(kept) : kept;
    }
    case "numbered":
      return numbered(rule, apply(rule.inner, value, dropped) as Members[]);
    case "chat_turns":
      return (apply(rule.inner, value, dropped) as Members[]).map((turn) =>
        chatTurn(rule, turn, dropped),
      );
    case "instructions":
      return instructions(value as Members);
  }
}

/** Takes an object of the API. Its keys leave sorted, and a null counts as an absent key. */
export function shape(
  ruleFor: (name: string) => Rule,
  nullable: readonly string[],
  value: Json,
  dropped: Dropped,
): Members {
  if (!(value instanceof Map)) throw new Unfit("must be an object");
  const kept: Members = new Map();
  for (const [name, item] of sorted(value)) {
    const rule = ruleFor(name);
    if (item === null) {
      if (nullable.includes(name)) kept.set(name, null);
    } else if (rule.rule === "drop") {
      dropped.push([name]);
    } else {
      const noted = dropped.length;
      const sent = at(name, rule, item, dropped);
      if (sent !== undefined) kept.set(name, sent);
      for (const place of dropped.slice(noted)) place.push(name);
    }
  }
  return kept;
}

export function sorted(members: Members): [string, Json][] {
  return [...members].sort(([one], [other]) => (one < other ? -1 : 1));
}

export function userTurn(content: string): Json[] {
  return [new Map(Object.entries({ role: "user", content }))];
}

function at(step: string | number, rule: Rule, value: Json, dropped: Dropped): Json | undefined {
  try {
    return apply(rule, value, dropped);
  } catch (error) {
    if (error instanceof Unfit) error.place.push(step);
    throw error;
  }
}

function each(rule: Rule, items: Json[], dropped: Dropped): Json[] {
  const kept = items.map((item, place) => at(place, rule, item, dropped));
  return kept.filter((item) => item !== undefined);
}

function byType(rule: Of<"by_type">, value: Json, dropped: Dropped): Members | undefined {
  if (!(value instanceof Map)) throw new Unfit("must be an object");
  const kind = value.get("type");
  if (typeof kind === "string") {
    const rules = own(rule.kinds, kind) ?? own(rule.kinds, kind.replace(/_[0-9]{8}$/, "_*"));
    const only = own(rule.only, kind);
    if (rules && (!only || has(value, ...only))) {
      const ruleFor = (name: string) =>
        own(rules, name) ?? own(rule.common, name) ?? (name === "type" ? TEXT : DROP);
      return shape(ruleFor, [], value, dropped);
    }
    if (rules || rule.code === null || rule.dropped.includes(kind)) {
      dropped.push([kind]);
      return undefined;
    }
  }
  const reason = `must be one of: ${Object.keys(rule.kinds).join(", ")}`;
  throw new Unfit(reason, rule.code ?? undefined, "type");
}

function has(holder: Members, key: string, values: readonly Json[]): boolean {
  const found = member(holder, key);
  return values.includes(found instanceof Map ? member(found, "type") : found);
}

function text(value: Json): string {
  if (typeof value !== "string") throw new Unfit("must be a string");
  return value;
}

function isWhole(value: Json | undefined): boolean {
  return value instanceof Num && value.whole;
}

function number(value: Json): Num {
  if (value instanceof Num && value.whole) return value;
  const real = value instanceof Num ? Number(value.text) : NaN;
  if (!Number.isFinite(real)) throw new Unfit("must be a number");
  return Number.isSafeInteger(real) ? new Num(String(real)) : float(real);
}

function integer(rule: Of<"integer">, value: Json): Num {
  const whole = number(value);
  if (!whole.whole) throw new Unfit("must be a whole number");
  const [least, most] = rule.bounds ?? [-Infinity, null];
  if (Number(whole.text) >= least && Number(whole.text) <= (most ?? Infinity)) return whole;
  const range = most === null ? `at least ${least}` : `from ${least} to ${grouped(most)}`;
  throw new Unfit(`must be ${range}`);
}

function media(rule: Of<"media">, url: string): string {
  if (rule.bare && !url.includes(":")) return url;
  const found = new RegExp(`^${rule.head}`, "u").exec(url);
  if (found) return `data:${found[1]};base64,${url.slice(found[0].length)}`;
  throw new Unfit("must hold the media itself, in base64; nothing is fetched", "media_not_inline");
}

function plain(rule: Of<"plain">, kept: Json[]): Json {
  let only = kept.length === 1 ? kept[0] : undefined;
  if (only instanceof Map && only.size === 2 && only.get("type") === rule.kind) {
    only = only.get("text");
  }
  return only && typeof only === "string" ? only : kept;
}

function numbered(rule: Of<"numbered">, messages: Members[]): Members[] {
  const names = new Map<string, string>();
  const keeps = new RegExp(`^(?:${rule.keeps})$`);
  const rename = (holder: Members, keys: string[]) => {
    for (const key of keys) {
      const old = holder.get(key);
      if (typeof old !== "string" || keeps.test(old)) continue;
      if (!names.has(old)) names.set(old, `call${String(names.size + 1).padStart(5, "0")}`);
      holder.set(key, names.get(old)!);
    }
  };
  for (const message of messages) {
    rename(message, rule.keys);
    const parts = message.get(rule.parts);
    if (Array.isArray(parts)) for (const part of parts) rename(part as Members, rule.part_keys);
  }
  return messages;
}

function chatTurn(rule: Of<"chat_turns">, message: Members, dropped: Dropped): Members {
  const keepsName = rule.named.includes(message.get("role") as string);
  if (!keepsName && message.delete("name")) dropped.push(["name"]);
  if (!message.has("tool_calls") || !isEmpty(message.get("content"))) return message;
  return new Map(sorted(message.set("content", null)));
}

function instructions(request: Members): Members {
  const [first, ...rest] = (request.get("input") ?? []) as Json[];
  const content = member(first, "content");
  const leads = member(first, "role") === "system" && typeof content === "string" && content;
  if (!leads || !rest.length || request.has("instructions")) return request;
  return request.set("instructions", content).set("input", rest);
}
