/** What was checked on each node, and what came of it. */

import type { Check, VerificationError } from "../errors.ts";
import type { Release } from "../generated/records.ts";
import { WARNING_TIME } from "../generated/session.ts";
import { rfc3339 } from "../verify/dates.ts";
import type { Reliance } from "../verify/index.ts";

export interface CheckResult {
  readonly name: Check;
  readonly ok: boolean;
  readonly detail: string;
}

export interface NodeReport {
  readonly name: string;
  readonly ok: boolean;
  /** They stop at the first that fails. */
  readonly checks: readonly CheckResult[];
  /** Who could defeat them, and was accepted by the app. */
  readonly trusted: readonly Reliance[];
  /** Of what will soon fail a check. */
  readonly warnings: readonly string[];
  /** Why no evidence came, in which case nothing was checked. */
  readonly unreachable?: string;
}

export interface Report {
  readonly ok: boolean;
  readonly simulated: boolean;
  readonly nodes: readonly NodeReport[];
  /** The app asked for a cache, and a node that passed keeps one. */
  readonly cache: boolean;
  /** That of all the nodes, each once. */
  readonly trusted: readonly Reliance[];
}

export function warningsOf({ name, expires }: Release, now: number): string[] {
  const days = Math.floor((expires - now) / 86400);
  const left = days > 1 ? `${days} days` : "under 2 days";
  return expires - now > WARNING_TIME
    ? []
    : [`release ${name} expires in ${left}, at ${rfc3339(expires)}`];
}

export function failing(report: NodeReport, { check, detail }: VerificationError): NodeReport {
  const others = report.checks.filter(({ name }) => name !== check);
  return { ...report, ok: false, checks: [...others, { name: check, ok: false, detail }] };
}

export function reportOf(nodes: readonly NodeReport[], simulated: boolean, cache: boolean): Report {
  const each = new Map(nodes.flatMap((node) => node.trusted).map((one) => [one.could, one]));
  return {
    ok: nodes.every((node) => node.ok),
    simulated,
    nodes,
    cache,
    trusted: [...each.values()],
  };
}
