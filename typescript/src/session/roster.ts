/** Which machines can read a prompt for a model, by the newest manifest and its roster. */

import type { Account } from "../choice/credit.ts";
import { Fleet, machines } from "../choice/fleet.ts";
import { Choice } from "../choice/rules.ts";
import { VerificationError } from "../errors.ts";
import { excerpt } from "../formats/bytes.ts";
import type { Head } from "../generated/records.ts";
import { LONG_AGO, posixTime } from "../io/deadline.ts";
import { below, shuffled } from "../io/random.ts";
import { ignoring, Mutex } from "../io/tasks.ts";
import type { VerifiedNode } from "../verify/index.ts";

export function namesIn(head: Head | undefined): string[] {
  return head?.manifest.nodes.map((node) => node.name) ?? [];
}

/** One model's machines: the state machine's numbers for them, and their nodes' names. */
export class Candidates {
  readonly machineOf: ReadonlyMap<string, number>;
  readonly fleet: Fleet;
  /** Those that failed in a way that a challenge can clear. */
  readonly absent = new Set<number>();
  /** By a challenge, and have answered no prompt since. */
  readonly cleared = new Set<number>();
  readonly groups: readonly (readonly string[])[];

  constructor(groups: readonly (readonly string[])[], minimum: number) {
    this.groups = groups;
    this.machineOf = new Map(groups.flatMap((names, at) => names.map((name) => [name, at])));
    this.fleet = new Fleet(groups.length, minimum);
  }

  /** Turns a draw among earlier machines into one among these that costs no more, if it can. */
  carried(name: string, earlier: Candidates): string | undefined {
    const now = this.namesOf(this.machineOf.get(name) ?? -1);
    const then = earlier.namesOf(earlier.machineOf.get(name) ?? -1);
    if (!now.length || !now.every((each) => then.includes(each))) return undefined;
    // A draw from one machine was never paid for.
    if (earlier.groups.length === 1 && this.groups.length > 1) return undefined;
    const at = below(this.groups.length) - earlier.groups.length;
    if (at < 0) return name;
    const added = this.groups.filter((names) => !names.some((each) => earlier.machineOf.has(each)));
    return shuffled(added[at] ?? [], 1)[0];
  }

  answered(machine: number): void {
    this.fleet.answered(machine);
    this.cleared.delete(machine);
  }

  namesOf(machine: number): readonly string[] {
    return this.groups[machine] ?? [];
  }
}

/** The state of the choice that all prompts share. */
export class Roster {
  /** Of the last failure, for an error that a later prompt throws. */
  cause = "";
  /** When a node failed or a prompt was lost. */
  lastFailure = LONG_AGO;
  readonly #lock = new Mutex();
  readonly #choices = new Map<string, Choice>();
  readonly #byModel = new Map<string, { head: Head; candidates: Candidates }>();
  readonly #accountOf: (model: string) => Account;
  readonly #minimum: number;
  readonly #allowSharedCache: boolean;

  constructor(accountOf: (model: string) => Account, minimum: number, allowSharedCache: boolean) {
    this.#accountOf = accountOf;
    this.#minimum = minimum;
    this.#allowSharedCache = allowSharedCache;
  }

  /** The models that prompts have asked for. */
  get models(): string[] {
    return [...this.#byModel.keys()];
  }

  /**
   * Runs one step of a model's choice. Only such a step may change a fleet, or a draw could be paid
   * for among more machines than it is made among. Each model has its own credit, or a busy model's
   * answers would pay to steer a rare one.
   */
  step<T>(model: string, work: (choice: Choice, now: number) => T | Promise<T>): Promise<T> {
    const choice = this.#choices.get(model) ?? new Choice(this.#accountOf(model), below);
    this.#choices.set(model, choice);
    return this.#lock.run(() => work(choice, posixTime()));
  }

  /** Fails the `model` check if no listed node may be sent a prompt for `model`. */
  candidates(head: Head, model: string): Candidates {
    const known = this.#byModel.get(model);
    if (known?.head === head) return known.candidates;
    this.#requirePublished(head, model);
    const serving = head.manifest.nodes.filter((n) => !n.models.length || n.models.includes(model));
    const groups = machines(serving);
    if (!groups.length) throw new VerificationError("model", `no node serves ${quoted(model)}`);
    const same = known && JSON.stringify(known.candidates.groups) === JSON.stringify(groups);
    const candidates = same ? known.candidates : new Candidates(groups, this.#minimum);
    this.#byModel.set(model, { head, candidates });
    return candidates;
  }

  /** Does the same, but gives nothing in place of the error. */
  candidatesIfAny(head: Head | undefined, model: string): Candidates | undefined {
    try {
      return head && this.candidates(head, model);
    } catch (error) {
      return ignoring(VerificationError)(error);
    }
  }

  serves(node: VerifiedNode, name: string): boolean {
    const model = node.models.get(name);
    return model !== undefined && (this.#allowSharedCache || !model.shared_cache);
  }

  fail(candidates: Candidates, machine: number, absent: boolean): Promise<void> {
    return this.#lock.run(() => {
      candidates.fleet.fail(machine, posixTime());
      // A host that passes challenges and fails prompts must not be let back in each time.
      candidates.absent[absent && !candidates.cleared.has(machine) ? "add" : "delete"](machine);
    });
  }

  /** Notes a challenge that passed. It does not show that a model which failed works again. */
  passed(candidates: Candidates, machine: number): Promise<void> {
    return this.#lock.run(() => {
      if (!candidates.absent.delete(machine)) return;
      candidates.cleared.add(machine);
      candidates.fleet.failed.delete(machine);
    });
  }

  /**
   * Returns the absent machines of each model that is down to `min_nodes`. A draw then costs a
   * whole purse, so no credit is earned until one of them is back.
   */
  missed(): string[] {
    return [...this.#byModel].flatMap(([model, { candidates }]) => {
      const { fleet, absent } = candidates;
      if (this.#minimum === 1 || fleet.count() > this.#minimum) return [];
      return [...absent].filter((each) => fleet.failed.has(each)).map((each) => `${each} ${model}`);
    });
  }

  #requirePublished(newest: Head, name: string): void {
    const published = newest.manifest.releases.flatMap((release) => release.models);
    const named = published.filter((model) => model.name === name);
    if (!named.length) {
      const names = [...new Set(published.map((model) => model.name))].sort().join(", ");
      throw new VerificationError(
        "model",
        `no release lists ${quoted(name)}; use one of: ${names}`,
      );
    }
    if (!this.#allowSharedCache && named.every((model) => model.shared_cache)) {
      throw new VerificationError(
        "model",
        `the server of ${name} shares its prompt cache between users, so timing can tell one what ` +
          "another asked; to accept that, pass allowSharedCache: true",
      );
    }
  }
}

export function quoted(model: string): string {
  return `'${excerpt(model)}'`;
}

export function tooFew(needed: number, found: number, cause = ""): VerificationError {
  return new VerificationError(
    "node",
    `min_nodes is ${needed} but only ${found} distinct machine(s) can serve, so the relay could ` +
      `be steering this client${cause && `; ${cause}`}`,
  );
}
