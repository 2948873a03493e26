/**
 * Twins: more runs of the gateway at once on one machine than the machine has names.
 *
 * A statement is made at an unknown moment between the challenge and its answer, so only what
 * holds for every such moment counts, and a slow relay can hide twins but never feign them.
 */

import { equal, toHex } from "../formats/bytes.ts";
import type { Head, Moment, Sighting, Twins } from "../generated/records.ts";
import { DRIFT, MAX_DISAGREEMENT, SLACK } from "../generated/twins.ts";
import type { Appraisal } from "./node.ts";

/** Times are in seconds: before the challenge left, and after its answer came. */
export function sightingOf(
  { evidence, machine, statement }: Appraisal,
  newest: Head,
  sent: Moment,
  received: Moment,
): Sighting {
  const listed = newest.manifest.nodes.filter((node) => node.hardware_id === machine.hardwareId);
  const names = new Set(listed.map((node) => node.name)).size;
  const attested = { statement: evidence.statement, quote: evidence.quote.raw };
  return { run: statement.run, age: statement.age / 1000, sent, received, names, attested };
}

/** Returns proof if one machine's sightings show more runs at one moment than it had names. */
export function findTwins(hardwareId: string, sightings: readonly Sighting[]): Twins | undefined {
  for (const middle of sightings) {
    const others = new Map<string, Sighting[]>();
    for (const later of sightings) {
      const shown = equal(later.run, middle.run) ? [] : spanning(middle, later, sightings);
      if (shown.length) others.set(toHex(later.run), shown);
    }
    const [involved, runs] = [[middle, ...[...others.values()].flat()], others.size + 1];
    if (involved.every((each) => runs > each.names)) {
      return { version: 1, hardware_id: hardwareId, runs, sightings: involved };
    }
  }
  return undefined;
}

/** The sightings, if any, that show `later`'s run serving both before and after `middle`. */
function spanning(middle: Sighting, later: Sighting, all: readonly Sighting[]): Sighting[] {
  if (later.sent.monotonic <= middle.received.monotonic) return [];
  const earlier = all.find(
    (each) => each.received.monotonic < middle.sent.monotonic && equal(each.run, later.run),
  );
  if (earlier) return [earlier, later]; // Order alone shows it, whatever the clocks did.
  const monotonic = later.received.monotonic - middle.sent.monotonic;
  const wall = later.received.wall - middle.sent.wall;
  const steady = Math.abs(monotonic - wall) <= MAX_DISAGREEMENT;
  return steady && later.age > Math.max(monotonic, wall) * (1 + DRIFT) + SLACK ? [later] : [];
}
