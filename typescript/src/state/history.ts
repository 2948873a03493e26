/** Keeps the log's newest head, so that every checkpoint this device accepts lies on one history. */

import { StateError, VerificationError } from "../errors.ts";
import { Fork, type Head, type LogTrust, Remembered } from "../generated/records.ts";
import { Forked, keepRoster, observe } from "../verify/index.ts";
import type { Records, Stored } from "./store.ts";

const ADVICE =
  "Restore it, or delete it to start afresh: this device then forgets the log's history and the " +
  "revocations that it has seen.";

export class History {
  readonly #stored: Stored<Remembered>;
  readonly #records: Records;
  readonly #log: LogTrust;

  constructor(records: Records, log: LogTrust) {
    this.#records = records;
    this.#log = log;
    this.#stored = records.open("log", "", Remembered, ADVICE);
  }

  /** Returns the newest head that any tab or process has stored. */
  async newest(): Promise<Head | undefined> {
    return (await this.#stored.read())?.head;
  }

  /** Joins `head` to the history. Returns the newest head, with the expiry of `head`. */
  async observe(head: Head, tiles: ReadonlyMap<string, Uint8Array>): Promise<Head> {
    let newest = head;
    try {
      await this.#stored.change((known) => {
        const observed = observe(known, head, tiles, this.#log);
        newest = observed.newest;
        return observed.remembered;
      });
    } catch (error) {
      if (!(error instanceof Forked)) throw error;
      const which = error.proof.checkpoints.map((note) => note.split("\n\n")[0]).join();
      const kept = await keepProof(this.#records.open("fork", which, Fork, ""), error.proof);
      throw new VerificationError(error.check, `${error.detail}; ${kept}`);
    }
    return newest;
  }

  /** Keeps the roster of `head`, if that is the one that the stored head lacks. */
  async keepRoster(head: Head): Promise<void> {
    await this.#stored.change((known) => known && keepRoster(known, head));
  }
}

/** Stores proof of misbehaviour, and says where it is. A failure must not hide the finding. */
export async function keepProof<T>(stored: Stored<T>, proof: T): Promise<string> {
  try {
    await stored.change(() => proof);
    return `the proof is kept in ${stored.place}`;
  } catch (error) {
    if (!(error instanceof StateError)) throw error;
    return `the proof is not saved: ${error.message}`;
  }
}
