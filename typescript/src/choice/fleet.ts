/** The machines that can read a prompt, and which of them have failed lately. */

import { FIRST_BACK_OFF, LONGEST_BACK_OFF } from "../generated/choice.ts";
import type { Node } from "../generated/records.ts";

/** Returns a uniform number from 0 up to, but not including, its own. */
export type Below = (bound: number) => number;

/** Groups the names of nodes that share a machine or a backend, in the roster's order. */
export function machines(nodes: readonly Node[]): string[][] {
  const above = new Map<string, string>();
  const root = (machine: string): string => {
    for (let parent; (parent = above.get(machine) ?? machine) !== machine; machine = parent) {
      above.set(machine, above.get(parent) ?? parent);
    }
    return machine;
  };
  for (const node of nodes) {
    for (const backend of node.backends) above.set(root(backend), root(node.hardware_id));
  }
  const groups = new Map<string, string[]>();
  for (const node of nodes) {
    const key = root(node.hardware_id);
    if (!groups.get(key)?.push(node.name)) groups.set(key, [node.name]);
  }
  return [...groups.values()];
}

/** Machines numbered from 0. */
export class Fleet {
  /** Draws made early: a machine, and among how many. */
  readonly ahead: { machine: number; among: number }[] = [];
  /** Until when each is set aside. */
  readonly failed = new Map<number, number>();
  readonly #backOffs = new Map<number, number>();
  readonly size: number;
  readonly minimum: number;

  /** No draw is among fewer than `minimum`. */
  constructor(size: number, minimum = 1) {
    this.size = size;
    this.minimum = minimum;
  }

  count(without: Iterable<number> = []): number {
    return this.size - this.#skipped(without).size;
  }

  /** Picks uniformly among the standing machines, less those in `without`. */
  pick(below: Below, without: Iterable<number> = []): number {
    const skipped = [...this.#skipped(without)].sort((a, b) => a - b);
    let machine = below(this.size - skipped.length);
    for (const each of skipped) if (each <= machine) machine++;
    return machine;
  }

  /** Sets a machine aside, for twice as long as the last time unless it answered since. */
  fail(machine: number, now: number): void {
    if (this.failed.has(machine)) return;
    const last = this.#backOffs.get(machine) ?? 0;
    const backOff = Math.min(2 * last || FIRST_BACK_OFF, LONGEST_BACK_OFF);
    this.#backOffs.set(machine, backOff);
    this.failed.set(machine, now + backOff);
  }

  answered(machine: number): void {
    this.#backOffs.delete(machine);
  }

  restoreDue(now: number): void {
    for (const [machine, until] of this.failed) {
      // One that lies too far ahead shows that the clock was set back.
      if (until <= now || until > now + LONGEST_BACK_OFF) this.failed.delete(machine);
    }
  }

  restoreAll(but: ReadonlySet<number>): void {
    for (const machine of this.failed.keys()) if (!but.has(machine)) this.failed.delete(machine);
  }

  #skipped(without: Iterable<number>): Set<number> {
    return new Set([...this.failed.keys(), ...without]);
  }
}
