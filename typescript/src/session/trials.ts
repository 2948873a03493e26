/** What one prompt finds out about a model's machines by challenging them. Nothing here draws. */

import { type UndersealError, VerificationError } from "../errors.ts";
import type { Head } from "../generated/records.ts";
import { AT_ONCE, RECENT, RESTART_WAIT } from "../generated/session.ts";
import { type Deadline, LONG_AGO, monotonic } from "../io/deadline.ts";
import { shuffled } from "../io/random.ts";
import { modelNamed } from "../minimal/index.ts";
import type { Outcome } from "./node-cache.ts";
import { NodeDown, Silent } from "./relay-errors.ts";
import { Candidates, quoted, type Roster, tooFew } from "./roster.ts";
import type { Verifier } from "./verifier.ts";

export class Trials {
  /** As the release spells it, once a manifest is known. */
  model: string;
  candidates = new Candidates([], 1);
  /** How nodes have failed this prompt, other than by their own sealed word. */
  readonly errors: UndersealError[] = [];
  /** The names that failed this prompt. */
  readonly failedNames = new Set<string>();
  /** How many machines must be verified before a prompt is sent. */
  readonly needed: number;
  readonly roster: Roster;
  readonly verifier: Verifier;
  readonly #asked: string;
  readonly deadline: Deadline;

  constructor(roster: Roster, verifier: Verifier, asked: string, deadline: Deadline) {
    this.roster = roster;
    this.verifier = verifier;
    this.#asked = asked;
    this.deadline = deadline;
    this.model = asked;
    this.needed = verifier.cache.service.min_nodes;
  }

  /** Whether no other node could serve. */
  get alone(): boolean {
    return this.candidates.machineOf.size === 1;
  }

  get cause(): string {
    return this.errors.at(-1)?.message ?? "";
  }

  /** Takes the release's name for the model that was asked for. */
  spell(head: Head): string {
    const published = head.manifest.releases.flatMap((release) => release.models);
    return (this.model = modelNamed(
      this.#asked,
      published.map((model) => model.name),
    ));
  }

  /** Verifies a node. A service's only one gets time to come back. */
  async reached(name: string, since = LONG_AGO): Promise<Outcome> {
    const began = monotonic();
    for (let silences = 0; ; await this.deadline.sleep(0.25)) {
      const { result } = await this.verifier.check(name, since, this.deadline);
      const restarting = result instanceof NodeDown && monotonic() < began + RESTART_WAIT;
      const slow = result instanceof Silent && ++silences < 3;
      if (!this.alone || !(restarting || slow)) return result;
    }
  }

  /** Verifies a node that is drawn already, and sees that it serves the model. */
  async again(name: string, since = LONG_AGO): Promise<Outcome> {
    const result = await this.reached(name, since);
    if (result instanceof Error || this.roster.serves(result, this.model)) return result;
    // It may have only just got its model.
    if (since === LONG_AGO) return this.again(name, monotonic() - RECENT);
    return new VerificationError("model", `node ${name} does not serve ${quoted(this.model)}`);
  }

  /** Verifies a node, and beside it as many other machines as `min_nodes` asks for. */
  async verified(name: string): Promise<Outcome> {
    const own = this.candidates.machineOf.get(name);
    const passing = new Set<number | undefined>();
    for (let asked = [name]; this.needed > 1; asked = []) {
      for (const machine of await this.passing()) passing.add(machine);
      const have = new Set([...passing, own]);
      if (have.size >= this.needed) break;
      const others = this.unasked(have, this.needed - have.size);
      if (!others.length) throw tooFew(this.needed, passing.size, this.cause);
      const results = await this.ask([...asked, ...others], LONG_AGO);
      const result = results.get(name);
      if (result instanceof Error) return result;
      // One that is about to expire has passed too, or it would be asked again without end.
      for (const each of results.keys()) {
        if (!this.failedNames.has(each)) passing.add(this.candidates.machineOf.get(each));
      }
    }
    return this.again(name);
  }

  /** Notes that a node failed. Its machine is set aside once all its names have. */
  async failed(name: string, error: UndersealError | undefined, absent = true): Promise<void> {
    const { candidates, roster } = this;
    this.failedNames.add(name);
    if (error) {
      this.errors.push(error);
      [roster.cause, roster.lastFailure] = [error.message, monotonic()];
    }
    const machine = candidates.machineOf.get(name);
    if (machine === undefined) return;
    const all = candidates.namesOf(machine).every((each) => this.failedNames.has(each));
    if (all) await roster.fail(candidates, machine, absent);
  }

  /** Returns verified machines that serve the model, up to one more than are needed. */
  async passing(since = LONG_AGO): Promise<Set<number>> {
    const { cache } = this.verifier;
    const [newest, found] = [await cache.history.newest(), new Set<number>()];
    for (const name of cache.latest.keys()) {
      const [node, machine] = [
        cache.valid(name, newest, since),
        this.candidates.machineOf.get(name),
      ];
      if (node && machine !== undefined && this.roster.serves(node, this.model)) found.add(machine);
      if (found.size > this.needed) break;
    }
    return found;
  }

  unasked(skipped: ReadonlySet<number | undefined> = new Set(), count: number = AT_ONCE): string[] {
    if (this.failedNames.size > 3 * AT_ONCE) return [];
    const { machineOf, fleet } = this.candidates;
    const all = [...machineOf].filter(
      ([name, at]) => !skipped.has(at) && !this.failedNames.has(name),
    );
    const standing = all.filter(([, machine]) => !fleet.failed.has(machine));
    return shuffled(standing.length ? standing : all, count).map(([name]) => name);
  }

  /** Challenges nodes that were not drawn, and notes how they did. */
  async ask(names: readonly string[], since: number): Promise<Map<string, Outcome>> {
    const results = await this.verifier.checkAll(names, since, this.deadline);
    for (const [name, result] of results) {
      const machine = this.candidates.machineOf.get(name);
      if (result instanceof Error) await this.failed(name, result);
      else if (!this.roster.serves(result, this.model)) {
        await this.failed(
          name,
          new VerificationError("model", `no node serves ${quoted(this.model)}`),
        );
      } else if (machine !== undefined) await this.roster.passed(this.candidates, machine);
    }
    return results;
  }

  /** Whether a node has passed since the last failure. It asks a likely one, and then many. */
  async anyPasses(): Promise<boolean> {
    const since = this.roster.lastFailure;
    if ((await this.passing(since)).size) return true;
    const [likely = -1] = await this.passing();
    const first =
      since === LONG_AGO ? await this.#asForADraw() : this.candidates.namesOf(likely).slice(0, 1);
    for (const names of [first, this.unasked()]) {
      await this.ask(
        names.filter((name) => !this.failedNames.has(name)),
        since,
      );
      if ((await this.passing(since)).size) return true;
    }
    return !this.errors.length; // With no failure to report, the draw will find out.
  }

  /** Returns what the next draw will challenge. To ask more would show a low credit. */
  async #asForADraw(): Promise<string[]> {
    const { candidates, roster, model } = this;
    const [drawn = -1] = await roster.step(model, (choice) => choice.drawAhead(candidates.fleet));
    const others = this.unasked(new Set([drawn]), this.needed - 1);
    return [...shuffled(candidates.namesOf(drawn), 1), ...others];
  }
}
