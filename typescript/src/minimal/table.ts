/** The shapes of the exported request table. Python's `minimal/table` defines each rule. */

import * as exported from "../generated/table.ts";

export type Rules = Readonly<Record<string, Rule>>;

export type Rule =
  | { rule: "data" | "drop" | "text" | "flag" | "number" | "tokens" | "prompts" | "instructions" }
  | { rule: "integer"; bounds: [number, number | null] | null }
  | { rule: "media"; head: string; bare: boolean }
  | { rule: "file_name"; extensions: string[] }
  | { rule: "refuse"; reason: string; advice: string; harmless: unknown[] }
  | { rule: "each"; item: Rule; lone: boolean }
  | { rule: "text_or"; longer: Rule; string: Rule }
  | { rule: "shape"; rules: Rules; nullable: string[]; others: Rule }
  | {
      rule: "by_type";
      kinds: Record<string, Rules>;
      common: Rules;
      code: string | null;
      dropped: string[];
      only: Record<string, [string, (string | null)[]]>;
    }
  | { rule: "usual"; inner: Rule; assumed: unknown[] }
  | { rule: "plain"; inner: Rule; kind: string | null }
  | { rule: "filled"; inner: Rule; defaults: Record<string, string> }
  | { rule: "user_turn" | "arguments"; inner: Rule }
  | {
      rule: "numbered";
      inner: Rule;
      keys: string[];
      parts: string;
      part_keys: string[];
      keeps: string;
    }
  | { rule: "chat_turns"; inner: Rule; named: string[] };

export interface Route {
  /** All its fields' rules. */
  readonly rules: ReadonlyMap<string, Rule>;
  readonly nullable: string[];
  readonly forced: Record<string, boolean>;
  readonly streams: boolean | null;
  readonly ends: string[];
  readonly form: boolean;
  readonly renamed: Record<string, string>;
  readonly named_by: string[];
  readonly whole: Rule;
  readonly extras: Record<string, Rules>;
  readonly packs: boolean;
}

/** Looks up a name that a caller chose, so that `constructor` finds nothing. */
export function own<T>(record: Readonly<Record<string, T>>, name: string): T | undefined {
  return Object.hasOwn(record, name) ? record[name] : undefined;
}

function resolved(value: unknown): unknown {
  if (typeof value !== "object" || !value) return value;
  if (Array.isArray(value)) return value.map(resolved);
  if ("$ref" in value) return resolved(own(exported.PARTS, String(value.$ref).split("/")[2]!));
  return Object.fromEntries(Object.entries(value).map(([name, item]) => [name, resolved(item)]));
}

const routes = new Map<string, Route>();

export function routeAt(path: string): Route | undefined {
  if (!routes.has(path) && Object.hasOwn(exported.ROUTES, path)) {
    const route = resolved(own(exported.ROUTES, path)) as Route & { fields: Rules[] };
    routes.set(path, { ...route, rules: new Map(route.fields.flatMap((f) => Object.entries(f))) });
  }
  return routes.get(path);
}
