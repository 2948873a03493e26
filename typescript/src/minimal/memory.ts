/**
 * Remembers answers on the Responses API, so that an app can refer to them and no node stores any.
 *
 * A model server's ids can be guessed, and a node can repeat them. So each id gets a random ending
 * on its way to the app. Only the caller that got an answer can then name it.
 */

import { randomBytes } from "@noble/hashes/utils.js";

import { Refusal } from "../errors.ts";
import { toHex, utf8 } from "../formats/bytes.ts";
import { ENDS, ENTRY_BYTES, MAX_BYTES, MAX_IDS, PATH } from "../generated/memory.ts";
import { isEmpty, type Json, member, read, write } from "./json.ts";
import { type Call, MAX_REQUEST_BYTES } from "./request.ts";
import { userTurn } from "./rules.ts";

const IS_ID = /^[!#-[\]-~]{1,128}$/;
// In a string a quote is escaped, so this finds only members, and never the model's text.
const ID_MEMBER = /("(?:id|item_id|response_id)": ?")([!#-[\]-~]{1,128})"/g;
const HOLDS_IDS = /"(?:response|item)": ?\{/;
const DECODER = new TextDecoder("utf-8", { ignoreBOM: true });

type Kind = "item" | "previous_response";

/** JSON values with commas between, and their size in UTF-8. */
interface Items {
  readonly text: string;
  readonly size: number;
}

interface Entry extends Items {
  readonly previous?: string;
}

/** Keeps entries in this process alone, and forgets those that were used longest ago. */
export class Memory {
  readonly #entries = new Map<string, Entry>();
  readonly #most: number;
  #size = 0;

  constructor(most: number = MAX_BYTES) {
    this.#most = most;
  }

  /** Returns the call with all its history written out, and what will remember its answer. */
  recall(call: Call): [Call, Recorder | undefined] {
    if (call.path !== PATH) return [call, undefined];
    const [named, input] = [call.asked("previous_response_id"), call.asked("input") ?? []];
    const previous = isEmpty(named) ? undefined : named;
    const items = typeof input === "string" ? userTurn(input) : input;
    if (!Array.isArray(items) || !(previous === undefined || typeof previous === "string")) {
      return [call, undefined]; // The table says what is wrong.
    }
    const [refers, stores] = [items.some(isReference), call.asked("store") !== false];
    if (!(previous || refers || stores)) return [call, undefined];
    const own = refers ? this.#writtenOut(items) : written(items);
    if (previous || refers) {
      const whole = read(`{"input":[${within([...this.#history(previous), own]).text}]}`);
      call = call.changed(whole.set("previous_response_id", null));
    }
    return [call, stores ? new Recorder(this, { ...own, previous }, call.stream) : undefined];
  }

  clear(): void {
    this.#entries.clear();
    this.#size = 0;
  }

  keep(kind: Kind, name: string, entry: Entry): void {
    const key = `${kind} ${name}`;
    if (this.#entries.has(key) || entry.size + ENTRY_BYTES > MAX_REQUEST_BYTES) return;
    this.#entries.set(key, entry);
    this.#size += entry.size + ENTRY_BYTES;
    for (const [oldest, { size }] of this.#entries) {
      if (this.#size <= this.#most) break;
      this.#entries.delete(oldest);
      this.#size -= size + ENTRY_BYTES;
    }
  }

  #get(kind: Kind, name: string, field: string): Entry {
    const key = `${kind} ${name}`;
    const entry = this.#entries.get(key);
    if (!entry) {
      throw new Refusal(
        400,
        `${kind}_not_found`,
        `\`${field}\` names an answer that this client does not remember: it keeps only its own ` +
          `latest ${this.#most >> 20} MiB, until it is closed, and none with \`store: false\`; ` +
          "send the whole conversation as `input`",
      );
    }
    this.#entries.delete(key);
    this.#entries.set(key, entry);
    return entry;
  }

  #writtenOut(items: Json[]): Items {
    return within(
      items.map((item, place) =>
        isReference(item)
          ? this.#get("item", member(item, "id") as string, `input[${place}].id`)
          : written([item]),
      ),
    );
  }

  #history(name: string | undefined): Items[] {
    const turns = [];
    while (name) {
      const turn = this.#get("previous_response", name, "previous_response_id");
      turns.push(turn);
      name = turn.previous;
    }
    return turns.reverse();
  }
}

/** Gives one answer's ids their ending, and hands the answer to the memory as it ends. */
export class Recorder {
  ending = `_${toHex(randomBytes(16))}`;
  readonly #ids = new Set<string>();
  readonly #memory: Memory;
  readonly #asked: Entry;
  readonly #stream: boolean;

  constructor(memory: Memory, asked: Entry, stream: boolean) {
    this.#memory = memory;
    this.#asked = asked;
    this.#stream = stream;
  }

  /** Takes whole events, or all of an unstreamed answer. */
  feed(data: Uint8Array): Uint8Array {
    const text = DECODER.decode(data);
    if (!this.#stream) this.#note(ENDS[0], object(text), null);
    else if (HOLDS_IDS.test(text)) {
      for (const line of text.split("\n")) {
        if (!line.startsWith("data:") || !HOLDS_IDS.test(line)) continue;
        const event = object(line.slice(5));
        this.#note(member(event, "type"), member(event, "response"), member(event, "item"));
      }
    }
    return utf8(
      text.replace(ID_MEMBER, (whole, start: string, name: string) =>
        this.#ids.has(name) ? `${start}${name}${this.ending}"` : whole,
      ),
    );
  }

  #note(kind: Json, response: Json, item: Json): void {
    const found = response instanceof Map ? response.get("output") : [item];
    const output = Array.isArray(found) ? found : [];
    const [ended, name] = [ENDS.some((end) => end === kind), this.#named(response)];
    for (const each of output) {
      const own = this.#named(each);
      if (own && (ended || kind === "response.output_item.done")) {
        this.#memory.keep("item", own, written([each]));
      }
    }
    if (ended && name) {
      const turn = joined([this.#asked, written(output)]);
      this.#memory.keep("previous_response", name, { ...this.#asked, ...turn });
    }
  }

  /** Returns the id by which the app will know an answer or an item. */
  #named(holder: Json): string | undefined {
    const name = member(holder, "id");
    if (typeof name !== "string" || !IS_ID.test(name) || this.#ids.size >= MAX_IDS) return;
    this.#ids.add(name);
    return name + this.ending;
  }
}

function isReference(item: Json): boolean {
  const kind = member(item, "type") ?? (member(item, "role") === null ? "item_reference" : null);
  return kind === "item_reference" && typeof member(item, "id") === "string";
}

function written(items: Json[]): Items {
  const text = items.map(write).join();
  return { text, size: utf8(text).length };
}

function joined(pieces: Items[]): Items {
  const full = pieces.filter(({ size }) => size);
  const size = full.reduce((sum, piece) => sum + piece.size, Math.max(full.length - 1, 0));
  return { text: full.map(({ text }) => text).join(), size };
}

function within(pieces: Items[]): Items {
  if (pieces.reduce((sum, { size }) => sum + size, 0) <= MAX_REQUEST_BYTES) return joined(pieces);
  const message = `with its history, the request is over ${MAX_REQUEST_BYTES >> 20} MiB`;
  throw new Refusal(413, "too_large", message);
}

/** Reads what can be remembered. The app still gets an answer that cannot. */
function object(text: string): Json {
  try {
    return read(text);
  } catch {
    return null;
  }
}
