/** Remembers for a while the nodes that passed, in memory only. */

import { UndersealError, VerificationError } from "../errors.ts";
import { equal } from "../formats/bytes.ts";
import { MAX_EVIDENCE_AGE } from "../generated/protocol.ts";
import type { Head, Service } from "../generated/records.ts";
import { MARGIN } from "../generated/session.ts";
import { LONG_AGO, monotonic } from "../io/deadline.ts";
import { History } from "../state/history.ts";
import type { Records } from "../state/store.ts";
import { TwinWatch } from "../state/twins.ts";
import type { Trust, VerifiedNode } from "../verify/index.ts";
import { Challenger } from "./challenge.ts";
import type { NodeReport } from "./report.ts";

export type Outcome = VerifiedNode | UndersealError;

/** What one challenge gave. */
export interface Attempt {
  readonly result: Outcome;
  readonly report: NodeReport;
  readonly began: number;
  readonly ended: number;
  /** Its caller's time ran out. Others may have more patience. */
  readonly hurried?: boolean;
}

export class NodeCache {
  readonly latest = new Map<string, Attempt>();
  readonly history: History;
  readonly twins: TwinWatch;
  readonly challenger: Challenger;
  readonly service: Service;

  constructor(service: Service, records: Records, trust: Trust) {
    this.service = service;
    this.history = new History(records, service.log);
    this.twins = new TwinWatch(records);
    const forgetAll = () => this.latest.clear();
    this.challenger = new Challenger(service, this.history, this.twins, trust, forgetAll);
  }

  /** Returns a node whose verification began after `since`, and lasts `margin` seconds more. */
  valid(name: string, newest: Head | undefined, since = LONG_AGO, margin: number = MARGIN) {
    const attempt = this.latest.get(name);
    if (!attempt || attempt.began < since || attempt.result instanceof Error) return undefined;
    const node = attempt.result;
    // A newer manifest may have revoked it, whichever tab or process on this device saw that one.
    const current = newest !== undefined && equal(node.head.root, newest.root);
    // The wall clock can be set back, and the monotonic one stands still during sleep.
    const fresh =
      Date.now() / 1000 < node.expires - margin && monotonic() < attempt.began + MAX_EVIDENCE_AGE;
    return current && fresh ? node : undefined;
  }

  forget(node: VerifiedNode): void {
    if (this.latest.get(node.name)?.result === node) this.latest.delete(node.name);
  }
}

export function unreachable(name: string, error: UndersealError, began: number): Attempt {
  const report = {
    name,
    ok: false,
    checks: [],
    trusted: [],
    warnings: [],
    unreachable: error.message,
  };
  return { result: error, report, began, ended: monotonic() };
}

/** Returns the last error, but a failed check says more than a failed connection. */
export function clearest(outcomes: Iterable<Outcome>): UndersealError {
  const errors = [...outcomes].filter((outcome) => outcome instanceof UndersealError);
  const error = errors.filter((each) => each instanceof VerificationError).pop() ?? errors.pop();
  return error ?? new VerificationError("node", "no node is left to try");
}
