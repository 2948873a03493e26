/**
 * What a draw costs and who pays: "Choosing a node" in docs/protocol.md.
 *
 * A draw among k of N machines costs N/k, so whatever the relay does, one machine can expect no
 * more prompts than the total paid, divided by N. The caller runs one step at a time.
 */

import { AHEAD, CEILING, RESERVES, UNIT } from "../generated/choice.ts";
import type { Credit } from "../generated/records.ts";
import { type Account, at, pausing, plus } from "./credit.ts";
import type { Below, Fleet } from "./fleet.ts";

/** Why a draw is wanted. One that the prompt can do without must leave a reserve. */
export type Need = "first" | "failed" | "declined" | "busy" | "next";
export type Ending = "answered" | "excused" | "lost";
/** Why there is no draw: too few machines are left, it can be done without, or nothing pays. */
export type Stop = "exhausted" | "spared" | "unpaid";

/** One prompt's draws. */
export interface Turn {
  readonly earns: number;
  readonly purse: number;
  /** It began with no credit, so losing it starts a pause. */
  readonly lastChance: boolean;
  readonly leased: boolean;
  /** What left its purse in calls that were excused, even for others' draws. */
  spent: number;
  readonly tried: Set<number>;
  paid: number;
  ended: boolean;
}

function newTurn(earns: number, purse: number, lastChance: boolean, spent: number): Turn {
  const fresh = { leased: false, tried: new Set<number>(), paid: 0, ended: false };
  return { earns, purse, lastChance, spent, ...fresh };
}

/** Returns what a whole answer earns: 3 at most, and within the bound of `min_nodes`. */
function earning(fleet: Fleet): number {
  // Of two machines one must be able to fail, and no rule can tell that from steering.
  const share = fleet.size === 2 ? Infinity : Math.floor((2 * UNIT * fleet.size) / 3);
  const bound = fleet.minimum > 1 ? costOf(fleet, fleet.minimum) : Infinity;
  return Math.max(Math.min(3 * UNIT, share, bound), UNIT);
}

function costOf(fleet: Fleet, among: number): number {
  return Math.ceil((UNIT * fleet.size) / among);
}

export class Choice {
  /** What is left of the purses of the prompts under way. */
  #pool = 0;
  #purses = 0;
  /** What the ceiling cut off. A node that stops moves more leases than the credit can pay for. */
  #savings = 0;
  readonly #account: Account;
  readonly #below: Below;

  constructor(account: Account, below: Below) {
    this.#account = account;
    this.#below = below;
  }

  credit(now: number): Promise<Credit> {
    return this.#account((credit) => at(credit, now));
  }

  /**
   * `leased` says that the prompt continues a lease, and `leases` how many are live. A prompt that
   * is sent again goes on with its purse, less what it spent `earlier`.
   */
  async begin(fleet: Fleet, now: number, leased = false, leases = 0, earlier = 0): Promise<Turn> {
    this.#savings = Math.min(this.#savings, leases * earning(fleet));
    // With one machine there is nowhere to be steered to. A lease earns on its first turn alone,
    // or a relay could save up on its later ones, and break it until it liked the draw.
    if (fleet.size <= 1 || leased) return { ...newTurn(0, 0, false, 0), leased };
    const [credit, earns] = [await this.credit(now), earning(fleet)];
    const purse = credit.paused ? 0 : Math.max(earns - earlier, 0);
    const turn = newTurn(earns, purse, credit.balance < UNIT, earlier);
    this.#pool += turn.purse;
    this.#purses += turn.purse;
    return turn;
  }

  /** Draws a machine that this prompt has not tried, and pays for it. */
  async draw(fleet: Fleet, turn: Turn, need: Need, now: number): Promise<number | Stop> {
    if (fleet.size - turn.tried.size < fleet.minimum) return "exhausted";
    const take = (machine: number): number => (turn.tried.add(machine), machine);
    if (fleet.size === 1) return take(0);
    const early = need === "first" ? fleet.ahead.shift() : undefined;
    if (early) {
      // The relay has seen its challenge, so it is paid for even if it has failed since.
      if (!(await this.charge(fleet, turn, early.among, now))) return "unpaid";
      if (!fleet.failed.has(early.machine)) return take(early.machine);
    }
    const [among, reserve] = [
      await this.#among(fleet, turn, now),
      (RESERVES as Partial<Record<Need, number>>)[need],
    ];
    if (reserve) {
      // Against queues, the pool keeps what the prompts under way would need if one machine failed
      // or declined them all. The credit's reserve covers a few.
      const holding = need !== "declined" && this.#purses > CEILING / 2;
      const held = holding ? Math.floor((2 * this.#purses) / fleet.size) : 0;
      if (!(await this.#pay(turn, costOf(fleet, among), now, reserve, held))) return "spared";
    } else if (!(await this.charge(fleet, turn, among, now))) return "unpaid";
    return take(fleet.pick(this.#below, turn.tried));
  }

  /** Pays for a draw among so many machines, or else starts a pause. */
  async charge(fleet: Fleet, turn: Turn, among: number, now: number): Promise<boolean> {
    if (fleet.size <= 1 || (await this.#pay(turn, costOf(fleet, among), now))) return true;
    await this.#account((credit) => pausing(at(credit, now), now));
    return false;
  }

  /** Returns the machines of the next prompts' first draws, which are paid for when used. */
  drawAhead(fleet: Fleet): number[] {
    const among = fleet.count();
    while (fleet.ahead.length < AHEAD && among && costOf(fleet, among) <= earning(fleet)) {
      fleet.ahead.push({ machine: fleet.pick(this.#below), among });
    }
    return fleet.ahead.map(({ machine }) => machine);
  }

  /** Settles a prompt. Only the first call for it counts. */
  async end(turn: Turn, ending: Ending, now: number): Promise<void> {
    if (turn.ended || !turn.earns) return;
    turn.ended = true;
    this.#purses -= turn.purse;
    if (ending === "answered") this.#pool += turn.earns - turn.spent - turn.purse;
    else if (ending === "lost") this.#pool -= turn.spent + turn.purse;
    else {
      const unspent = Math.min(Math.max(turn.purse - turn.paid, 0), this.#pool);
      this.#pool -= unspent;
      turn.spent += turn.purse - unspent;
    }
    const kept = Math.min(Math.max(this.#pool, 0), this.#purses);
    const moved = this.#pool - kept;
    this.#pool = kept;
    let over = 0;
    await this.#account((stored) => {
      const credit = at(stored, now);
      over = Math.max(credit.balance + moved - CEILING, 0);
      // Many answers cut at one stroke empty the credit, but only the next loss pauses.
      const broke = turn.lastChance && credit.balance + moved < 0;
      return plus(broke ? pausing(credit, now) : credit, moved);
    });
    this.#savings += over;
  }

  /** Decides which machines that failed get another chance, and counts those to draw among. */
  async #among(fleet: Fleet, turn: Turn, now: number): Promise<number> {
    const { balance } = await this.credit(now);
    if (balance > CEILING / 2) fleet.restoreDue(now);
    const among = fleet.count(turn.tried);
    // Only the upper half of the credit is spent on avoiding failures that may be over.
    const spare = Math.max(this.#pool, turn.earns) + Math.max(balance - CEILING / 2, 0);
    if (among < fleet.minimum || costOf(fleet, among) > spare) fleet.restoreAll(turn.tried);
    return fleet.count(turn.tried);
  }

  async #pay(turn: Turn, cost: number, now: number, reserve = 0, held = 0): Promise<boolean> {
    // One draw a turn, or a relay could spend all the savings on steering one conversation.
    const saved = turn.leased && !turn.paid ? Math.min(this.#savings, cost) : 0;
    const short = Math.max(cost - saved - Math.max(this.#pool - held, 0), 0);
    let paid = true as boolean;
    if (short || reserve) {
      await this.#account((stored) => {
        const credit = at(stored, now);
        paid = credit.balance >= short && (!reserve || credit.balance > reserve);
        return paid ? plus(credit, -short) : credit;
      });
    }
    if (paid) {
      this.#savings -= saved;
      this.#pool -= cost - saved - short;
      turn.paid += cost;
    }
    return paid;
  }
}
