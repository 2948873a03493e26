/** Writes the answers that need no model: listings and errors. */

import { Refusal } from "../errors.ts";
import { utf8 } from "../formats/bytes.ts";
import type { Model } from "../generated/records.ts";
import { LOCAL_ANSWERS as NAMES, ONE_MODEL } from "../generated/table.ts";
import { modelNamed, routeOf } from "./names.ts";
import { FieldRefusal } from "./request.ts";
import { own } from "./table.ts";

// A manifest has no dates for models, and no architectures, but the SDKs' types need them.
const NO_DATE = "1970-01-01T00:00:00Z";
const FAMILY = "unknown";

/** What a release does not state is `undefined`, and so is left out. */
function json(value: object): Uint8Array {
  return utf8(JSON.stringify(value));
}

function same(names: readonly string[], value: unknown): object {
  return Object.fromEntries(names.map((name) => [name, value]));
}

/**
 * Answers the `path` of a `Listing`. The models keep their order, and the first of a name.
 * `served` names those that a node now serves, if not all, and `containers` the releases' images.
 */
export function listing(
  path: string,
  models: readonly Model[],
  served?: ReadonlySet<string>,
  containers: readonly string[] = [],
): Uint8Array {
  const byName = new Map<string, Model>();
  for (const model of models) if (!byName.has(model.name)) byName.set(model.name, model);
  const all = [...byName.values()];
  if (path === "/api/version") return json({ version: ollamaVersion(containers) });
  if (path.startsWith("/api/")) {
    const shown = all.filter(({ name }) => path !== "/api/ps" || (served?.has(name) ?? true));
    return json({ models: shown.map(ollamaEntry) });
  }
  if (path.startsWith(ONE_MODEL)) {
    // A published name is ASCII.
    const name = path.slice(ONE_MODEL.length).replace(/%[0-7][0-9a-f]/gi, decodeURIComponent);
    return json(entry(one(name, all)));
  }
  return json({
    object: "list",
    data: all.map(entry),
    has_more: false,
    first_id: all[0]?.name ?? null,
    last_id: all.at(-1)?.name ?? null,
  });
}

/** Answers Ollama's `/api/show`. Apps find the context's length by the architecture. */
export function description(name: string, models: readonly Model[]): Uint8Array {
  const model = one(name, models);
  const length = model.context_length;
  return json({
    ...ollamaEntry(model),
    ...same(["license", "modelfile", "template"], ""),
    parameters: length ? `num_ctx ${length}` : "",
    model_info: { "general.architecture": FAMILY, [`${FAMILY}.context_length`]: length },
  });
}

function one(asked: string, models: readonly Model[]): Model {
  const names = models.map((model) => model.name);
  const model = models[names.indexOf(modelNamed(asked, names))];
  if (model) return model;
  throw new Refusal(404, "model_not_found", "this service has no model of that name");
}

/** Describes a model with the fields of both OpenAI and Anthropic, which share this path. */
function entry(model: Model): object {
  return {
    id: model.name,
    object: "model",
    created: 0,
    owned_by: "underseal",
    type: "model",
    display_name: model.name,
    created_at: NO_DATE,
    lifecycle: "active",
    ...same(NAMES.context_names, model.context_length),
    ...same(NAMES.output_names, model.max_output_tokens),
    abilities: model.abilities,
  };
}

function ollamaEntry(model: Model): object {
  const abilities = model.abilities ?? ["chat"];
  return {
    name: model.name,
    model: model.name,
    digest: model.weights_sha256,
    ...same(["modified_at", "expires_at"], NO_DATE),
    ...same(["size", "size_vram"], 0),
    details: {
      ...same(["parent_model", "format", "parameter_size", "quantization_level"], ""),
      family: FAMILY,
      families: [FAMILY],
    },
    capabilities: abilities.flatMap((ability) => own(NAMES.ollama_abilities, ability) ?? []),
    context_length: model.context_length,
    max_output_tokens: model.max_output_tokens,
  };
}

/** Returns the oldest Ollama that a release pins by a tag, or else the table's own. */
function ollamaVersion(containers: readonly string[]): string {
  const order = (one: readonly number[], other: readonly number[]) =>
    one.map((part, at) => part - other[at]!).find(Boolean) ?? 0;
  const tags = containers.flatMap((image) => {
    const found = new RegExp(NAMES.ollama_tag).exec(image);
    return found ? [found.slice(1).map(Number)] : [];
  });
  const oldest = tags.sort(order)[0] ?? NAMES.ollama_version;
  return [oldest, NAMES.least_ollama_version].sort(order)[1]!.join(".");
}

/** Writes a refusal in the form of the API that `target` belongs to. */
export function errorBody(target: string, refusal: Refusal): Uint8Array {
  const path = routeOf(target);
  const { status, code, message } = refusal;
  if (path.startsWith("/api/")) return json({ error: message });
  const fallback = status >= 500 ? "api_error" : "invalid_request_error";
  const error = { type: own(NAMES.error_types, String(status)) ?? fallback, code, message };
  if (!path.startsWith("/v1/messages")) return json({ error: { ...error, param: null } });
  // On this word the Anthropic SDK's tool runner sends whole conversations instead.
  const threaded = refusal instanceof FieldRefusal && refusal.field === "thread";
  const details = threaded ? { error_code: "thread_unsupported_request" } : undefined;
  return json({ type: "error", error: { ...error, details } });
}
