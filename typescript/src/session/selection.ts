/** One prompt's draws: the state machine chooses, and challenges find out whether it chose well. */

import type { Fleet } from "../choice/fleet.ts";
import type { Choice, Ending, Need, Stop, Turn } from "../choice/rules.ts";
import { StateError, type UndersealError, VerificationError } from "../errors.ts";
import { CEILING, UNIT } from "../generated/choice.ts";
import type { Head } from "../generated/records.ts";
import { AT_ONCE, RECENT } from "../generated/session.ts";
import { LONG_AGO, monotonic, posixTime } from "../io/deadline.ts";
import { shuffled } from "../io/random.ts";
import { ignoring } from "../io/tasks.ts";
import type { VerifiedNode } from "../verify/index.ts";
import type { Kept } from "./kept.ts";
import type { Leases } from "./leases.ts";
import { clearest } from "./node-cache.ts";
import { NodeDown, Silent } from "./relay-errors.ts";
import { Candidates, tooFew } from "./roster.ts";
import type { Trials } from "./trials.ts";

export class Selection {
  /**
   * From an earlier call of this prompt, and after `end` for the next. A relay can have a call
   * excused at no cost, so that must not give it another draw.
   */
  kept: Kept | undefined;
  /** The name being tried. */
  drawn: string | undefined;
  #turn: Turn | undefined;
  /** Other names of the machine that was drawn last. */
  #siblings: string[] = [];
  readonly #trials: Trials;
  /** The node that an earlier turn of the conversation drew. */
  readonly #leased: string | undefined;
  readonly #leases: Leases | undefined;

  constructor(trials: Trials, leased: string | undefined, leases: Leases | undefined, kept?: Kept) {
    this.kept = kept;
    this.#trials = trials;
    this.#leased = leased;
    this.#leases = leases;
  }

  /** Returns the first node to send to. */
  async first(): Promise<VerifiedNode> {
    const newest = await this.#newest();
    if (!newest?.manifest.nodes.length || newest.lacks_roster) {
      return (await this.next("first", await this.#start()))!;
    }
    await this.#findCandidates(newest);
    await this.#lookFirst();
    await this.#begin();
    const { kept } = this;
    const known = kept ? this.#upheld(kept.name, kept.among) : this.#adopt(this.#leased);
    return (await this.next("first", known))!;
  }

  /** Returns another node. Only a draw that the prompt can do without may give none. */
  async next(need: Need, name?: string): Promise<VerifiedNode | undefined> {
    const trials = this.#trials;
    for (;;) {
      while (!name && !this.#siblings.length) {
        if (need === "failed") await this.#lookFirst();
        const stop = await this.#draw(need);
        if (stop && need !== "first" && need !== "failed") return undefined;
        if (stop && !(await this.#followRoster())) throw await this.#explain(stop);
      }
      this.drawn = name ??= this.#siblings.pop()!;
      const result = await trials.verified(name);
      if (!(result instanceof Error)) {
        const earlier = trials.candidates;
        if (!(await this.#takeNewestRoster())) return result;
        name = this.#upheld(name, earlier);
        continue;
      }
      await trials.failed(name, result);
      await this.#takeNewestRoster();
      // One machine of very many names must not hold a prompt up.
      if (trials.errors.length > AT_ONCE) this.#siblings = [];
      [name, need] = [undefined, need === "first" ? "failed" : need];
    }
  }

  /** Settles the prompt. An answer is not thrown away for bad state: the next draw reports that. */
  async end(ending: Ending, answeredBy = ""): Promise<void> {
    const [{ candidates, roster }, turn] = [this.#trials, this.#turn];
    if (ending === "lost") roster.lastFailure = monotonic();
    if (!turn) return;
    const machine = candidates.machineOf.get(answeredBy);
    if (machine !== undefined) candidates.answered(machine);
    const name = this.drawn ?? "";
    const last = candidates.machineOf.get(name);
    // Or a host that cuts its answers would keep its share, and use up the credit.
    // After another machine's failure, the loss may not be this one's doing.
    const [own, failed] = [candidates.namesOf(last ?? -1), [...this.#trials.failedNames]];
    const alone = failed.length < own.length && failed.every((each) => own.includes(each));
    const cut = ending === "lost" && last !== undefined && alone;
    await Promise.all([
      cut && roster.fail(candidates, last, false),
      this.#step((choice, now) => choice.end(turn, ending, now)).catch(ignoring(StateError)),
    ]);
    const kept = { name, spent: turn.spent, among: candidates };
    if (name) this.kept = ending === "excused" ? kept : undefined;
  }

  #newest(): Promise<Head | undefined> {
    return this.#trials.verifier.cache.history.newest();
  }

  #step<T>(work: (choice: Choice, now: number, fleet: Fleet) => Promise<T>): Promise<T> {
    const { roster, model, candidates } = this.#trials;
    return roster.step(model, (choice, now) => work(choice, now, candidates.fleet));
  }

  async #begin(): Promise<Turn> {
    const leased = this.#leased !== undefined;
    return (this.#turn = await this.#step((choice, now, fleet) =>
      choice.begin(fleet, now, leased, this.#leases?.count(), this.kept?.spent),
    ));
  }

  /** A model is called unknown only on recent evidence, as it may have just been published. */
  async #findCandidates(newest: Head | undefined): Promise<Candidates> {
    const trials = this.#trials;
    const { roster, verifier, deadline } = trials;
    let candidates = newest && roster.candidatesIfAny(newest, trials.spell(newest));
    if (!candidates) {
      const node = await verifier.anyNode(monotonic() - RECENT, deadline);
      const head = (await this.#newest()) ?? node.head;
      candidates = roster.candidates(head, trials.spell(head));
    }
    return (this.#trials.candidates = candidates);
  }

  /** Draws among the service file's names. That stands if it is cheap, once N is known. */
  async #start(): Promise<string | undefined> {
    const trials = this.#trials;
    const names = new Set(trials.verifier.cache.service.nodes);
    const asked = shuffled([...names], trials.needed);
    const results = await trials.verifier.checkAll(asked, LONG_AGO, trials.deadline);
    if (names.size === 1) {
      // The only way in gets the patience of a service's only machine.
      trials.candidates = new Candidates([asked], 1);
      for (const [name, result] of results) {
        const waiting = result instanceof NodeDown || result instanceof Silent;
        if (waiting) results.set(name, await trials.reached(name));
      }
    }
    if ([...results.values()].every((result) => result instanceof Error)) {
      await trials.verifier.anyNode(LONG_AGO, trials.deadline, results);
    }
    const { groups, fleet } = await this.#findCandidates(await this.#newest());
    const turn = await this.#begin();
    for (const [name, result] of results)
      if (result instanceof Error) await trials.failed(name, result);
    // The likeliest machine had this many of the names, so it was a draw among `among`.
    const shares = groups.map((group) => group.filter((name) => names.has(name)).length);
    const among = Math.floor(names.size / Math.max(1, ...shares));
    const cheap = among >= trials.needed && fleet.size * UNIT <= among * turn.earns;
    if (!cheap && fleet.size > 1) return undefined;
    const paid = await this.#step((choice, now) => choice.charge(fleet, turn, among, now));
    const drawn = paid ? this.#adopt(asked[0]) : undefined;
    return drawn && !trials.failedNames.has(drawn) ? drawn : undefined;
  }

  #adopt(name: string | undefined): string | undefined {
    const { candidates } = this.#trials;
    const machine = candidates.machineOf.get(name ?? "");
    if (machine === undefined || !this.#turn) return undefined;
    this.#turn.tried.add(machine);
    this.#siblings = candidates.namesOf(machine).filter((other) => other !== name);
    return name;
  }

  /** Takes up a draw that was made from these or earlier machines. */
  #upheld(name: string, among: Candidates): string | undefined {
    return this.#adopt(name === this.#leased ? name : this.#trials.candidates.carried(name, among));
  }

  async #draw(need: Need): Promise<Stop | undefined> {
    const drawn = await this.#step((choice, now, fleet) =>
      choice.draw(fleet, this.#turn!, need, now),
    );
    if (typeof drawn === "string") return drawn;
    this.#siblings = shuffled(this.#trials.candidates.namesOf(drawn), 4 * AT_ONCE);
    return undefined;
  }

  /** After trouble, finds a node that passes before it draws, so that an outage is free. */
  async #lookFirst(): Promise<void> {
    const trials = this.#trials;
    if (trials.candidates.fleet.size === 1) return;
    const credit = await this.#step((choice, now) => choice.credit(now));
    const low = credit.paused || credit.balance <= CEILING / 2;
    if (low && !(await trials.anyPasses()) && !(await this.#followRoster())) {
      throw clearest(trials.errors);
    }
  }

  /** Moves to a newer roster, if nodes failed for being gone from it. */
  async #followRoster(): Promise<boolean> {
    const trials = this.#trials;
    const { verifier, candidates: known } = trials;
    if (!(await trials.passing()).size) {
      const others = verifier.cache.service.nodes.filter((name) => !known.machineOf.has(name));
      await verifier.checkAll(shuffled(others, AT_ONCE), LONG_AGO, trials.deadline);
    }
    return this.#takeNewestRoster();
  }

  /** Says whether the model's machines have changed. Nothing is refunded. */
  async #takeNewestRoster(): Promise<boolean> {
    const trials = this.#trials;
    const candidates = trials.roster.candidatesIfAny(await this.#newest(), trials.model);
    if (!candidates || candidates === trials.candidates) return false;
    [this.#siblings, this.drawn] = [[], undefined];
    trials.candidates = candidates;
    trials.failedNames.clear();
    if (this.#turn?.earns) this.#turn.tried.clear();
    else if (this.#turn) await this.#begin();
    return true;
  }

  async #explain(stop: Stop): Promise<UndersealError> {
    const trials = this.#trials;
    const cause = trials.cause;
    if (stop === "exhausted") {
      const left = trials.candidates.fleet.size - (this.#turn?.tried.size ?? 0);
      if (left && !(await trials.passing()).size) await trials.ask(trials.unasked(), LONG_AGO);
      const some = left && (await trials.passing()).size;
      return some ? tooFew(trials.needed, left, cause) : clearest(trials.errors);
    }
    // If none passes, the service is down, and nobody is steering.
    if (trials.errors.length && !(await trials.anyPasses())) return clearest(trials.errors);
    const { since, pause } = await this.#step((choice, now) => choice.credit(now));
    const last = cause || trials.roster.cause;
    return new VerificationError(
      "node",
      "too many draws have failed, so the relay could be steering this client to a node of its " +
        `choice; more credit comes in ${Math.max(since + pause - posixTime(), 1)} s` +
        (last && `; the last cause: ${last}`),
    );
  }
}
