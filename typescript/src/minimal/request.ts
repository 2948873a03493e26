/** Reads one request, checks it against the table, and writes it again from what was checked. */

import { Refusal } from "../errors.ts";
import { utf8 } from "../formats/bytes.ts";
import type { Model } from "../generated/records.ts";
import { ALWAYS, GUARDED, LIMITS, LISTINGS, ONE_MODEL, READS, ROUTES } from "../generated/table.ts";
import { isEmpty, type Json, member, type Members, read, write } from "./json.ts";
import { readForm, writeForm } from "./multipart.ts";
import { forHeader, routeOf, shown } from "./names.ts";
import { apply, DROP, type Dropped, shape, sorted, Unfit } from "./rules.ts";
import { own, type Route, routeAt, type Rule } from "./table.ts";

export const MAX_REQUEST_BYTES: number = LIMITS.max_request_bytes;

export type Fields = [string, string][];

/** Refuses one field of a request. `field` is its place, such as `messages[0].audio`. */
export class FieldRefusal extends Refusal {
  readonly field: string;

  constructor(unfit: Unfit) {
    const steps = unfit.place.map((at) => (typeof at === "number" ? `[${at}]` : `.${shown(at)}`));
    const field = steps.reverse().join("").replace(/^\./, "");
    super(400, unfit.code, `\`${field}\` ${unfit.message}`);
    this.field = field;
  }
}

/** A request for the list of models, or for one of them. No model server sees it. */
export class Listing {
  readonly path: string;

  constructor(path: string) {
    this.path = path;
  }
}

/** A request to a model. */
export class Call {
  readonly path: string;
  readonly model: string;
  readonly stream: boolean;
  /** Names what the table dropped when it was last applied, as a header's value. */
  dropped = "";
  readonly #document: Members;
  readonly #route: Route;

  constructor(path: string, model: string, document: Members) {
    this.path = path;
    this.model = model;
    this.#document = document;
    this.#route = routeAt(path)!;
    const [asked, usual] = [document.get("stream"), this.#route.streams];
    this.stream = typeof asked === "boolean" && usual !== null ? asked : Boolean(usual);
  }

  /** Whether `minimal` asks for base64 in the app's place, so the answer needs `asFloats`. */
  get wantsFloats(): boolean {
    const floats = (this.asked("encoding_format") ?? "float") === "float";
    const usual = (this.asked("embed_dtype") ?? this.asked("endianness")) === null;
    return this.#route.packs && floats && usual;
  }

  asked(name: string): Json {
    return member(this.#document, name);
  }

  changed(fields: Members): Call {
    return new Call(this.path, this.model, new Map([...this.#document, ...fields]));
  }

  /** Returns the header fields and body that the client seals. No header is the app's. */
  minimal(model: Pick<Model, "name" | "server" | "extra_fields">): [Fields, Uint8Array] {
    const route = this.#route;
    const rules = rulesFor(this.path, route, model);
    const dropped: Dropped = [];
    let fields;
    try {
      fields = shape((name) => rules.get(name) ?? DROP, route.nullable, this.#document, dropped);
      if (rules.has("tools")) requireChosenTool(this.#document, fields);
    } catch (error) {
      throw error instanceof Unfit ? new FieldRefusal(error) : error;
    }
    for (const [old, name] of Object.entries(route.renamed)) {
      if (fields.has(old)) fields.set(name, fields.get(old)!).delete(old);
    }
    fields = apply(route.whole, fields, dropped) as Members;
    for (const [name, value] of Object.entries(route.forced)) fields.set(name, value);
    fields.set("model", model.name);
    if (route.streams !== null) fields.set("stream", this.stream);
    if (this.wantsFloats) fields.set("encoding_format", "base64");

    const sentAsAsked = ([name, ...outer]: string[]) =>
      !outer.length && own(route.forced, name!) === this.asked(name!);
    this.dropped = forHeader(dropped.filter((place) => !sentAsAsked(place)));
    const ordered = new Map(sorted(fields));
    const [type, body] = route.form
      ? writeForm(ordered)
      : ["application/json", utf8(write(ordered))];
    return [[["content-type", type]], body];
  }
}

/** Finds a request's route and model. The table is applied later, once the model is known. */
export function parse(
  method: string,
  target: string,
  fields: Iterable<readonly [string, string]>,
  body: Uint8Array,
): Listing | Call {
  const path = routeOf(target);
  const lists = LISTINGS.some((listing) => listing === path) || path.startsWith(ONE_MODEL);
  if (lists && (method === "GET" || method === "HEAD")) return new Listing(path);
  const route = method === "POST" ? routeAt(path) : undefined;
  if (!route) {
    const taken = `POST ${Object.keys(ROUTES).join(", ")} and GET ${LISTINGS.join(", ")}`;
    throw new Refusal(404, "unknown_route", `no such route; this service takes ${taken}`);
  }
  if (body.length > MAX_REQUEST_BYTES) {
    throw new Refusal(413, "too_large", `the request is over ${MAX_REQUEST_BYTES >> 20} MiB`);
  }
  const headers = new Map([...fields].map(([name, value]) => [name.toLowerCase(), value]));
  if ((headers.get("content-encoding") ?? "identity") !== "identity") {
    throw new Refusal(415, "compressed", "send the request without a Content-Encoding");
  }
  const content = route.form
    ? readForm(headers.get("content-type") ?? "", body, route.rules)
    : read(body);
  const model = content.get(route.named_by.find((key) => !isEmpty(content.get(key))) ?? "model");
  if (typeof model !== "string") {
    throw new Refusal(400, "invalid_field", "`model` must be the name of a model");
  }
  return new Call(path, model, content);
}

/** Returns the rules for the fields that a server reads, and for those that its release adds. */
function rulesFor(
  path: string,
  route: Route,
  model: Pick<Model, "server" | "extra_fields">,
): Map<string, Rule> {
  const read = own<readonly string[]>(READS[model.server], path) ?? route.rules.keys();
  const taken = new Map<string, Rule>();
  const added = model.extra_fields.filter((name) => !own(route.renamed, name));
  for (const name of [...read, ...ALWAYS, ...added]) {
    const rule = route.rules.get(name);
    if (rule) taken.set(name, rule);
  }
  for (const name of model.extra_fields) {
    for (const extra of Object.entries(own(route.extras, name) ?? {})) taken.set(...extra);
    // No other spelling of a field that the table knows may pass unread.
    const lower = name.toLowerCase();
    const known = route.rules.has(lower) || GUARDED.some((guarded) => guarded === lower);
    if (!known && /^[a-z0-9]+$/.test(lower.replaceAll("_", ""))) taken.set(name, { rule: "data" });
  }
  return taken;
}

/** Refuses a request that does not just offer a dropped tool, but needs it called. */
function requireChosenTool(asked: Members, kept: Members): void {
  const [offered, left] = [asked.get("tools"), (kept.get("tools") ?? []) as Json[]];
  if (!Array.isArray(offered) || offered.length === left.length) return;
  const choice = member(asked, "tool_choice");
  const kind = choice instanceof Map ? member(choice, "type") : choice;
  let met;
  if (kind === "required" || kind === "any") met = left.length > 0;
  else if (kind === "tool" && choice instanceof Map) {
    met = left.some((tool) => member(tool, "name") === member(choice, "name"));
  } else {
    const types = left.map((tool) => member(tool, "type"));
    met = [null, "auto", "none", "allowed_tools", ...types].includes(kind);
  }
  if (met) return;
  const reason = "needs a tool that would run on the server; choose one that the app runs itself";
  throw new Unfit(reason, "unsupported_field", "tool_choice");
}
