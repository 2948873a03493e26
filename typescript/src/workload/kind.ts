/** What the platforms that boot a compose file have in common. */

import { sha384 } from "@noble/hashes/sha2.js";

import { concat, fromHex, toHex, utf8 } from "../formats/bytes.ts";
import type { DstackEvent, DstackImage, Release, TdxImage } from "../generated/records.ts";
import { EVENT_TYPE } from "../generated/workload.ts";
import type { Machine, TdxMeasurements } from "../verify/machine.ts";

/** A release or a backend, as the manifest lists it. */
export type Software = Pick<Release, "workload" | "compose_sha256" | "images" | "gpu">;

export interface Boot {
  readonly image: string; // In a few words.
  readonly flaw: string | undefined; // Why this boot is not fit to serve.
}

/** `said` is what a machine says of its own boot. Only a match with its quote proves that. */
export type Matcher = (
  measured: Machine["measurements"],
  software: Software,
  said: Uint8Array,
) => Boot | undefined;

export function booted(measured: TdxMeasurements, image: TdxImage | DstackImage): boolean {
  return (
    measured.mrtd === image.mrtd &&
    measured.rtmr0 === image.rtmr0 &&
    measured.rtmr1 === image.rtmr1 &&
    measured.rtmr2 === image.rtmr2
  );
}

/** The value of a register that has been extended with each of these in turn. */
export function extend(values: Uint8Array[]): string {
  return toHex(values.reduce((state, value) => sha384(concat(state, value)), new Uint8Array(48)));
}

/** The RTMR3 that these events leave. */
export function replay(events: readonly DstackEvent[]): string {
  const type = fromHex(EVENT_TYPE);
  return extend(
    events.map(({ name, payload }) => sha384(concat(type, utf8(`:${name}:`), payload))),
  );
}
