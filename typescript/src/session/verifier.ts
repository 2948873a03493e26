/** Challenges nodes and fills the cache. A failure of the relay as a whole is thrown, not kept. */

import { type Check, Timeout, VerificationError } from "../errors.ts";
import { CHECKS } from "../generated/protocol.ts";
import { AT_ONCE, CHALLENGE_TIMEOUT, NO_PROTECTION, WAKING } from "../generated/session.ts";
import { type Deadline, monotonic, posixTime } from "../io/deadline.ts";
import { shuffled } from "../io/random.ts";
import { Mutex, sideBySide } from "../io/tasks.ts";
import type { VerifiedNode } from "../verify/index.ts";
import { type Attempt, clearest, type NodeCache, type Outcome, unreachable } from "./node-cache.ts";
import { isBroken, RelayDown } from "./relay-errors.ts";
import { patiently, type Relay } from "./relay.ts";
import { failing, type NodeReport, warningsOf } from "./report.ts";
import { namesIn } from "./roster.ts";

export class Verifier {
  readonly #locks = new Map<string, Mutex>();
  readonly cache: NodeCache;
  readonly relay: Relay;
  readonly #outage: number | undefined;

  /** `outage` is how long it waits for a relay that is not there. */
  constructor(cache: NodeCache, relay: Relay, outage?: number) {
    this.cache = cache;
    this.relay = relay;
    this.#outage = outage;
  }

  async checkAll(names: readonly string[], since: number, deadline: Deadline) {
    const results = new Map<string, Outcome>();
    await sideBySide(names, AT_ONCE, async (name) => {
      results.set(name, (await this.check(name, since, deadline)).result);
    });
    return results;
  }

  /** Challenges a node, unless a result begun after `since` is valid. Waiters share one. */
  async check(name: string, since: number, deadline: Deadline): Promise<Attempt> {
    const attempt = () => this.#checkInTurn(name, since, deadline);
    return (await this.#valid(name, since)) ?? patiently(attempt, deadline, this.#outage);
  }

  /** Returns some node that passes. It asks one, unless one has failed, and then many at once. */
  async anyNode(since: number, deadline: Deadline, asked?: ReadonlyMap<string, Outcome>) {
    const { cache } = this;
    const errors = new Map([...(asked ?? [])].filter(([, result]) => result instanceof Error));
    const newest = await cache.history.newest();
    for (const name of cache.latest.keys()) {
      const node = cache.valid(name, newest, since);
      if (node) return node;
    }
    const untried = (names: readonly string[]) => names.filter((name) => !errors.has(name));
    for (const width of [errors.size ? AT_ONCE : 1, AT_ONCE, AT_ONCE, AT_ONCE]) {
      const listed = untried(namesIn(await cache.history.newest()));
      // The service file's names serve when the roster is so old that none of its nodes is left.
      const known = !listed.length || errors.size > AT_ONCE ? untried(cache.service.nodes) : [];
      const names = shuffled(known.length ? known : listed, width);
      for (const [name, result] of await this.checkAll(names, since, deadline)) {
        if (!(result instanceof Error)) return result;
        errors.set(name, result);
      }
    }
    throw clearest(errors.values());
  }

  async #valid(name: string, since: number, margin?: number): Promise<Attempt | undefined> {
    const newest = await this.cache.history.newest();
    return this.cache.valid(name, newest, since, margin) && this.cache.latest.get(name);
  }

  async #outdated(result: Outcome): Promise<boolean> {
    const newest = await this.cache.history.newest();
    return !(result instanceof Error) && (newest?.size ?? 0) > result.head.size;
  }

  #checkInTurn(name: string, since: number, deadline: Deadline): Promise<Attempt> {
    const [asked, lock] = [monotonic(), this.#locks.get(name) ?? new Mutex()];
    this.#locks.set(name, lock);
    const check = async () => {
      const last = this.cache.latest.get(name);
      // What came during the wait counts as this caller's own, however soon it expires. Or a host
      // could have its waiters challenge it one by one, and hold them all.
      const meanwhile = last && last.began >= since && last.ended >= asked && !last.hurried;
      if (meanwhile && last.result instanceof Error) return last;
      const valid = await this.#valid(name, since, meanwhile ? -WAKING : undefined);
      if (valid) return valid;
      let attempt = await this.#challenge(name, deadline);
      // A manifest that was stored meanwhile may have revoked it.
      while (await this.#outdated(attempt.result)) attempt = await this.#challenge(name, deadline);
      const { result, ended } = attempt;
      const hurried = result instanceof Timeout && ended >= deadline.at;
      this.cache.latest.set(name, { ...attempt, hurried });
      if (hurried) throw result;
      return attempt;
    };
    return lock.run(check, (turn) => deadline.race(turn, `node ${name} was not verified in time`));
  }

  async #challenge(name: string, deadline: Deadline): Promise<Attempt> {
    const [began, found] = [monotonic(), new Map<Check, string>()];
    const asking = { relay: this.relay, name, deadline: deadline.within(CHALLENGE_TIMEOUT) };
    const passed = (node?: VerifiedNode): NodeReport => {
      const checks = CHECKS.filter((check) => found.has(check)).map((check) => {
        const warning = check === "hardware" && this.cache.service.simulated;
        return {
          name: check,
          ok: true,
          detail: `${warning ? `${NO_PROTECTION} ` : ""}${found.get(check)}`,
        };
      });
      const warnings = node ? warningsOf(node.release, posixTime()) : [];
      return { name, ok: true, checks, trusted: node?.trusted ?? [], warnings };
    };
    try {
      const node = await this.cache.challenger.verify(asking, found);
      return { result: node, report: passed(node), began, ended: monotonic() };
    } catch (error) {
      if (error instanceof VerificationError) {
        const result = new VerificationError(error.check, `node ${name}: ${error.detail}`);
        return { result, report: failing(passed(), error), began, ended: monotonic() };
      }
      if (error instanceof RelayDown || !isBroken(error)) throw error;
      return unreachable(name, error, began);
    }
  }
}
