/** Watches each machine for twins, and keeps refusing one that has had them. */

import { VerificationError } from "../errors.ts";
import { toHex } from "../formats/bytes.ts";
import { type Moment, type Sighting, Twins } from "../generated/records.ts";
import { MAX_MACHINES, SPARE_RUNS } from "../generated/session.ts";
import { findTwins } from "../verify/index.ts";
import { keepProof } from "./history.ts";
import type { Records } from "./store.ts";

const ADVICE = "Restore it, or delete it to trust that machine again.";

/** Sightings stay in memory, as their order means nothing to another process. Proof is stored. */
export class TwinWatch {
  /** By machine and then by run, each in the order last seen: a run's first and last sighting. */
  readonly #seen = new Map<string, Map<string, Sighting[]>>();
  /** These count even if they could not be stored. */
  readonly #found = new Map<string, Twins>();
  readonly #records: Records;

  constructor(records: Records) {
    this.#records = records;
  }

  /** Fails the `key` check if the machine has ever had more runs than it now has names. */
  async observe(hardwareId: string, sighting: Sighting): Promise<void> {
    const stored = this.#records.open("twins", hardwareId, Twins, ADVICE);
    // A roster can lag behind a machine's new name, so proof counts against the newest.
    const counts = (proof?: Twins) => (proof && proof.runs > sighting.names ? proof : undefined);
    const proof =
      counts(await stored.read()) ??
      counts(this.#found.get(hardwareId)) ??
      counts(findTwins(hardwareId, this.#remember(hardwareId, sighting)));
    if (!proof) return;
    this.#found.set(hardwareId, proof);
    throw new VerificationError(
      "key",
      `its machine ran ${proof.runs} gateways at once, and the roster allows it ${sighting.names}, ` +
        "so its host could give each user other keys and link their prompts; " +
        (await keepProof(stored, proof)),
    );
  }

  /**
   * Notes that a run answered a prompt, for the machine's next challenge to be held against.
   * Otherwise a host could give the challenges to each new copy, and leave the old ones serving.
   */
  served(hardwareId: string, run: Uint8Array, sent: Moment, received: Moment): void {
    const known = this.#seen.get(hardwareId)?.get(toHex(run));
    const last = known?.at(-1);
    if (known && last && sent.monotonic > last.sent.monotonic)
      known[1] = { ...last, sent, received };
  }

  #remember(hardwareId: string, sighting: Sighting): Sighting[] {
    const [runs, run] = [
      this.#seen.get(hardwareId) ?? new Map<string, Sighting[]>(),
      toHex(sighting.run),
    ];
    const first = runs.get(run)?.slice(0, 1) ?? [];
    putLast(runs, run, [...first, sighting], sighting.names + SPARE_RUNS);
    putLast(this.#seen, hardwareId, runs, MAX_MACHINES);
    return [...runs.values()].flat();
  }
}

function putLast<T>(map: Map<string, T>, key: string, value: T, most: number): void {
  map.delete(key);
  const [oldest = key] = map.set(key, value).keys();
  if (map.size > most) map.delete(oldest);
}
