/**
 * Verifies nodes before prompts need them. It first runs once the first prompt has left. From then
 * on its times are random and follow no prompt, until the app has been idle for a while.
 */

import { UndersealError } from "../errors.ts";
import type { Head } from "../generated/records.ts";
import {
  AT_ONCE,
  CHALLENGE_TIMEOUT,
  IDLE,
  MEAN_LOOK,
  MEAN_WAIT,
  RECHECK,
  RENEW,
} from "../generated/session.ts";
import { type Caller, Deadline, LONG_AGO, monotonic } from "../io/deadline.ts";
import { below, exponential, shuffled } from "../io/random.ts";
import { detach, ignoring } from "../io/tasks.ts";
import type { Candidates, Roster } from "./roster.ts";
import type { Verifier } from "./verifier.ts";

export class Ahead {
  #running = false;
  #warm = false;
  #used = 0;
  #missed: string[] = [];
  #missedSince = 0;
  readonly #roster: Roster;
  readonly #verifier: Verifier;
  readonly #background: Caller;

  constructor(roster: Roster, verifier: Verifier, background: Caller) {
    this.#roster = roster;
    this.#verifier = verifier;
    this.#background = background;
  }

  /** Notes that a prompt has left, and starts the rounds if they are not running. */
  used(): void {
    this.#used = monotonic();
    if (this.#running) return;
    this.#running = true;
    detach(this.#run(), this.#background);
  }

  async #run(): Promise<void> {
    for (; ; this.#warm = true) {
      if (this.#warm) await this.#rest();
      if (monotonic() > this.#used + IDLE) break;
      // A prompt that meets the same error will report it.
      await this.#round(this.#warm && !below(RECHECK)).catch(ignoring(UndersealError));
      this.#verifier.relay.transport.expireIdle();
    }
    this.#running = false;
  }

  /** While a machine is missed, the wait is at most an eighth of the time that it has been. */
  async #rest(): Promise<void> {
    const [began, due] = [monotonic(), Deadline.in(exponential(MEAN_WAIT), this.#background)];
    // With a `min_nodes` of 1 none is ever missed, and a phone can sleep.
    const looking = this.#verifier.cache.service.min_nodes > 1;
    while (!due.passed) {
      await due.sleep(Math.min(looking ? exponential(MEAN_LOOK) : Infinity, due.at - monotonic()));
      const [now, missed] = [monotonic(), this.#roster.missed()];
      if (missed.some((each) => !this.#missed.includes(each))) this.#missedSince = now;
      this.#missed = missed;
      if (missed.length && now - began >= (now - this.#missedSince) / 8) return;
    }
  }

  async #round(recheck: boolean): Promise<void> {
    const [roster, verifier] = [this.#roster, this.#verifier];
    for (const model of roster.models) {
      const newest = await verifier.cache.history.newest();
      // A model that has been withdrawn must not hold up the others.
      const candidates = roster.candidatesIfAny(newest, model);
      if (!candidates) continue;
      const names = await this.#wanted(model, candidates, newest, recheck);
      const deadline = Deadline.in(2 * CHALLENGE_TIMEOUT, this.#background);
      for (const [name, result] of await verifier.checkAll(names, monotonic(), deadline)) {
        const machine = candidates.machineOf.get(name)!;
        if (!(result instanceof Error) && roster.serves(result, model)) {
          await roster.passed(candidates, machine);
        } else if (candidates.namesOf(machine).length === 1) {
          await roster.fail(candidates, machine, true);
        }
      }
    }
  }

  /** Returns all of a small fleet, or a large one's next draws, less the verified. */
  async #wanted(model: string, candidates: Candidates, newest: Head | undefined, recheck: boolean) {
    const { fleet, groups, absent } = candidates;
    const small = fleet.size <= AT_ONCE;
    const wanted = small
      ? [...groups.keys()]
      : await this.#roster.step(model, (c) => c.drawAhead(fleet));
    const names = wanted.flatMap((machine) => candidates.namesOf(machine).slice(0, AT_ONCE));
    const due = names.filter((name) => !this.#verifier.cache.valid(name, newest, LONG_AGO, RENEW));
    const missing = shuffled([...absent], 4).flatMap((each) =>
      candidates.namesOf(each).slice(0, 1),
    );
    return [...new Set([...due, ...missing, ...shuffled(names, Number(recheck))])];
  }
}
