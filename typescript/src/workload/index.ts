/** Which software a verified machine runs. Each kind of platform has a file here. */

import { KINDS } from "../generated/workload.ts";
import type { Machine } from "../verify/machine.ts";
import { dstack } from "./dstack.ts";
import type { Boot, Matcher, Software } from "./kind.ts";
import { secretvm } from "./secretvm.ts";

type Name = keyof typeof KINDS;

const MATCHERS: Record<Name, Matcher> = { dstack, secretvm };

export function kindOf(software: Software): (typeof KINDS)[Name] {
  return KINDS[software.workload as Name];
}

/** Returns the boot, if the machine's measurements are those of this software. */
export function bootOf(machine: Machine, software: Software, said: Uint8Array): Boot | undefined {
  return MATCHERS[software.workload as Name](machine.measurements, software, said);
}
