/** Challenges every node afresh, for a report. Nothing here is a draw. */

import { machines } from "../choice/fleet.ts";
import { Timeout, type UndersealError, VerificationError } from "../errors.ts";
import { MAX_EVIDENCE } from "../generated/protocol.ts";
import { AT_ONCE, CHALLENGE_TIMEOUT, ROUNDS, SURVEY_OUTAGE } from "../generated/session.ts";
import { type Deadline, monotonic } from "../io/deadline.ts";
import { sideBySide } from "../io/tasks.ts";
import { requestParts } from "../ohttp/bhttp.ts";
import { EMPTY, join } from "../ohttp/buffers.ts";
import { sealChunks } from "../ohttp/seal.ts";
import { CHALLENGE_KEY, type VerifiedNode } from "../verify/index.ts";
import { type Attempt, clearest, type Outcome, unreachable } from "./node-cache.ts";
import { isBroken, RelayDown, Silent } from "./relay-errors.ts";
import { patiently } from "./relay.ts";
import { keepsCache } from "./leases.ts";
import { failing, type Report, reportOf } from "./report.ts";
import { namesIn, tooFew } from "./roster.ts";
import { SealedResponse } from "./sealed-response.ts";
import type { Verifier } from "./verifier.ts";

export class Survey {
  readonly #found = new Map<string, Attempt>();
  #stopped: UndersealError | undefined; // The relay is down, or the time is up.
  readonly #verifier: Verifier;
  readonly #deadline: Deadline;

  constructor(verifier: Verifier, deadline: Deadline) {
    this.#verifier = verifier;
    this.#deadline = deadline;
  }

  /** Returns the report, and the error that a prompt would now throw, if any. */
  async report(cache: boolean): Promise<[Report, UndersealError | undefined]> {
    for (let names; (names = await this.#unasked()).length;) await this.#askAll(names);
    // They may be slow, and now get longer.
    const silent = this.#results().every((result) => result instanceof Silent);
    if (silent) await this.#askAll([...this.#found.keys()]);
    // More rounds, so that two gateways behind one name may show.
    for (let round = 1; round < ROUNDS; round++) {
      await this.#askAll(this.#passed().map((node) => node.name));
    }
    await this.#tryChunked();
    const failure = await this.#failure();
    const nodes = [...this.#found.values()]
      // Too few nodes is no fault of any one of them, but none may be used.
      .map(({ report }) =>
        report.ok && failure instanceof VerificationError ? failing(report, failure) : report,
      )
      .sort((one, other) => (one.name < other.name ? -1 : 1));
    const kept = cache && this.#passed().some((node) => [...node.models.values()].some(keepsCache));
    return [reportOf(nodes, this.#verifier.cache.service.simulated !== null, kept), failure];
  }

  #results(): Outcome[] {
    return [...this.#found.values()].map((attempt) => attempt.result);
  }

  #passed(): VerifiedNode[] {
    return this.#results().filter((result): result is VerifiedNode => !(result instanceof Error));
  }

  /** Returns the roster's other names, and those that passed under an older manifest. */
  async #unasked(): Promise<string[]> {
    const { history, service } = this.#verifier.cache;
    const [newest, found] = [await history.newest(), this.#found];
    let names = new Set(namesIn(newest));
    for (const node of this.#passed()) {
      if (newest && node.head.size < newest.size) found.delete(node.name);
    }
    if (this.#passed().length) {
      // A name that only the service file still has is no part of the service.
      for (const name of found.keys()) if (!names.has(name)) found.delete(name);
    } else if ([...names].every((name) => found.has(name))) names = new Set(service.nodes);
    return [...names].filter((name) => !found.has(name));
  }

  #askAll(names: readonly string[]): Promise<void> {
    return sideBySide(names, AT_ONCE, async (name) => {
      const began = monotonic();
      try {
        if (this.#stopped) throw this.#stopped;
        this.#found.set(name, await this.#verifier.check(name, began, this.#deadline));
      } catch (error) {
        if (!(error instanceof RelayDown || error instanceof Timeout)) throw error;
        this.#stopped = error;
        if (!this.#found.has(name)) this.#found.set(name, unreachable(name, error, began));
      }
    });
  }

  /** Sends one request in a prompt's media type, which not every relay carries. */
  async #tryChunked(): Promise<void> {
    const [passed, deadline] = [this.#passed(), this.#deadline];
    const [node] = passed;
    if (!node || this.#stopped) return;
    // Under the challenge key it gets a sealed refusal, which shows as much as an answer.
    const request = await sealChunks(CHALLENGE_KEY, join(requestParts("GET", "/", [], EMPTY)));
    try {
      const post = () => this.#verifier.relay.post(node.name, request, deadline);
      const reply = await patiently(post, deadline, SURVEY_OUTAGE);
      await new SealedResponse(reply, request, MAX_EVIDENCE).drain(
        deadline.within(CHALLENGE_TIMEOUT),
      );
    } catch (error) {
      if (!isBroken(error)) throw error;
      for (const { name } of error instanceof RelayDown ? passed : [node]) {
        const found = this.#found.get(name)!;
        const why = `a chunked request failed: ${error.message}`;
        const report = { ...found.report, ok: false, unreachable: why };
        this.#found.set(name, { ...found, result: error, report });
      }
    }
  }

  async #failure(): Promise<UndersealError | undefined> {
    const { history, service } = this.#verifier.cache;
    const passed = new Set(this.#passed().map((node) => node.name));
    if (!passed.size) return clearest(this.#results());
    const groups = machines((await history.newest())?.manifest.nodes ?? []);
    const count = groups.filter((names) => names.some((name) => passed.has(name))).length;
    if (count >= service.min_nodes) return undefined;
    const cause = passed.size < this.#found.size ? clearest(this.#results()).message : "";
    return this.#stopped ?? tooFew(service.min_nodes, count, cause);
  }
}
