/** What the client keeps beyond one page or process, and the place that keeps it. */

import { FormatError, StateError } from "../errors.ts";
import { digest, reason, text, utf8 } from "../formats/bytes.ts";
import { fromJson, type Schema, toJson } from "../formats/schema.ts";
import type { LogTrust } from "../generated/records.ts";
import { Mutex } from "../io/tasks.ts";
import { logKey } from "../verify/index.ts";

/** Durable text by name, shared by every tab and process of the app. */
export interface Store {
  get(name: string): Promise<string | undefined>;
  /**
   * Stores `value` if `expected` is what is stored now, and says whether it did. It must compare
   * and write as one step, and the write must have lasted by then, or a token could be spent twice.
   */
  swap(name: string, expected: string | undefined, value: string): Promise<boolean>;
  /** Tells a person where to find `name`. */
  place?(name: string): string;
}

const MAX_TRIES = 1000;

/** One record, kept as a line of JSON and then its SHA-256, so that damage never goes unnoticed. */
export class Stored<T> {
  #cached: { stored?: string; record?: T } = {};
  readonly #writing = new Mutex();
  readonly #store: Store;
  readonly #name: string;
  readonly #schema: Schema<T>;
  readonly #advice: string;

  /** `advice` tells the owner of a damaged record what to do. */
  constructor(store: Store, name: string, schema: Schema<T>, advice: string) {
    this.#store = store;
    this.#name = name;
    this.#schema = schema;
    this.#advice = advice;
  }

  get place(): string {
    return this.#store.place?.(this.#name) ?? `the stored record ${this.#name}`;
  }

  /** Returns the same object for as long as the record stays the same. */
  async read(): Promise<T | undefined> {
    return (await this.#load()).record;
  }

  /**
   * Replaces the record with what `change` makes of it, unless that is the same object. If another
   * writer comes between, `change` is called again, and only its last call counts.
   */
  change<R extends T | undefined>(change: (known: T | undefined) => R): Promise<R> {
    return this.#writing.run(async () => {
      for (let tries = 0; tries < MAX_TRIES; tries++) {
        const known = await this.#load();
        const record = change(known.record);
        if (record === known.record || record === undefined) return record;
        const body = toJson<T>(record, this.#schema);
        const stored = `${text(body, "the record")}\n${digest(body)}\n`;
        if (await this.#use("write", () => this.#store.swap(this.#name, known.stored, stored))) {
          this.#cached = { stored, record };
          return record;
        }
      }
      throw new StateError(`cannot write ${this.place}: others keep changing it`);
    });
  }

  async #load(): Promise<{ stored?: string; record?: T }> {
    const stored = await this.#use("read", () => this.#store.get(this.#name));
    if (stored == null) return {};
    if (stored === this.#cached.stored) return this.#cached;
    const [line = ""] = stored.split("\n", 1);
    try {
      const body = utf8(line);
      if (stored !== `${line}\n${digest(body)}\n`) throw new FormatError("its checksum is wrong");
      return (this.#cached = { stored, record: fromJson(body, this.#schema, "its content") });
    } catch (error) {
      throw new StateError(
        `${this.place} is damaged, or from a later version: ${reason(error)}. ${this.#advice}`,
      );
    }
  }

  async #use<R>(verb: string, work: () => Promise<R>): Promise<R> {
    try {
      return await work();
    } catch (error) {
      throw new StateError(`cannot ${verb} ${this.place}: ${reason(error)}`, { cause: error });
    }
  }
}

/** One service's records. They are named after its log's key, so no other service can claim them. */
export class Records {
  readonly #prefix: string;
  readonly #store: Store;

  constructor(store: Store, log: LogTrust) {
    this.#store = store;
    this.#prefix = digest(utf8(logKey(log))).slice(0, 32);
  }

  /** `which` tells apart the records of one kind. */
  open<T>(kind: string, which: string, schema: Schema<T>, advice: string): Stored<T> {
    const name = `${this.#prefix}.${kind}${which && `-${digest(utf8(which)).slice(0, 16)}`}`;
    return new Stored(this.#store, name, schema, advice);
  }
}
