/**
 * Gets one prompt answered, by one node after another until an answer begins.
 *
 *     silence, a cut, a clear error   draw again, or throw if the credit cannot pay
 *     it says that it cannot serve    draw again if credit is to spare, or else tell the app
 *     it says that it is busy         the same, or else queue at the shortest
 */

import type { Ending, Need } from "../choice/rules.ts";
import { ConfigError, Refusal, StateError, TokenError, UndersealError } from "../errors.ts";
import { Code } from "../generated/protocol.ts";
import { NOT_HERE, PROVOKED, REDRAWS, UNABLE } from "../generated/session.ts";
import { monotonic } from "../io/deadline.ts";
import type { VerifiedNode } from "../verify/index.ts";
import { NodeAnswer } from "./answer.ts";
import { Courier, MayHaveRun, type Prompt } from "./courier.ts";
import { Lag } from "./lag.ts";
import { RelayDown } from "./relay-errors.ts";
import type { Kept } from "./kept.ts";
import { Selection } from "./selection.ts";
import type { Trials } from "./trials.ts";

const isAmong = (codes: readonly string[], code = "") => codes.includes(code);

export class Delivery {
  readonly #start = monotonic();
  readonly #selection: Selection;
  readonly #courier: Courier;
  #refused: NodeAnswer | undefined; // For the app, unless another node answers.
  readonly #queues = new Map<string, number>();
  #modelErrors = 0;
  #triesLeft = Infinity;
  readonly #trials: Trials;
  readonly #prompt: Prompt;

  constructor(trials: Trials, prompt: Prompt, kept: Kept | undefined) {
    this.#trials = trials;
    this.#prompt = prompt;
    this.#selection = new Selection(trials, prompt.lease?.node, prompt.leases, kept);
    this.#courier = new Courier(trials, prompt);
  }

  /** After a failure that cost nothing: the draw that the same content must get again. */
  get kept(): Kept | undefined {
    // If the node took most of the time, and not the relay, a retry may go elsewhere.
    const { flowing, posted } = this.#courier;
    return flowing && monotonic() - posted > posted - this.#start
      ? undefined
      : this.#selection.kept;
  }

  /** Returns the answer for the app, and sees to it that the draws are settled. */
  async answer(): Promise<NodeAnswer> {
    const [selection, began] = [this.#selection, new Lag(0, this.#prompt.mode).wait()];
    const { lease } = this.#prompt;
    let answer: NodeAnswer;
    try {
      const first = await selection.first();
      this.#courier.queueing = first.name === lease?.node; // Its cache is worth the wait.
      answer = await this.#deliver(first);
    } catch (error) {
      lease?.end(false);
      const { doubt } = this.#courier;
      const ending = this.#ending(error, began);
      this.#refused?.close();
      await selection.end(ending);
      throw error instanceof TokenError && doubt ? doubt : error; // It would say that no prompt ran.
    }
    if (answer.head.status === 200) {
      lease?.answered(answer.node, answer.node.models.get(this.#trials.model)!);
    }
    answer.whenOver((ending) => {
      if (ending === "lost") this.#trials.verifier.cache.forget(answer.node);
      if (isAmong(PROVOKED, answer.head.code)) ending = "lost";
      const whole = ending === "answered" && answer.head.status === 200;
      lease?.end(whole);
      void selection.end(ending, whole ? answer.node.name : undefined);
    });
    return answer;
  }

  /** Decides whether a prompt that got no answer is held against the credit. */
  #ending(error: unknown, began: Lag): Ending {
    const { flowing, tokenless, lag } = this.#courier;
    if (this.#trials.errors.length) return "lost";
    const { verifier, deadline } = this.#trials;
    // A refusal is of the app's request.
    const blameless = error instanceof RelayDown || error instanceof Refusal;
    if (flowing || tokenless || blameless || verifier.relay.down) return "excused";
    // Even a bug counts, or a relay that could set it off would draw for free.
    const left = deadline.caller.signal?.aborted && !(error instanceof UndersealError);
    return left && !(lag ?? began).stalled ? "excused" : "lost";
  }

  async #deliver(first: VerifiedNode): Promise<NodeAnswer> {
    for (let node: VerifiedNode | undefined = first; node;) {
      const tried: VerifiedNode = node;
      this.#triesLeft--;
      const verdict = await this.#courier.sendTo(tried).then(
        (answer) => this.#judge(answer),
        (error: unknown) => this.#judgeFailure(tried, error),
      );
      if (verdict instanceof NodeAnswer) {
        if (verdict !== this.#refused) this.#refused?.close();
        return verdict;
      }
      node = await this.#following(verdict);
    }
    return this.#refused!;
  }

  /** Returns the next node to try: a new draw, or else the one with the shortest queue. */
  async #following(need: Need): Promise<VerifiedNode | undefined> {
    const [selection, courier, queues] = [this.#selection, this.#courier, this.#queues];
    [courier.lag, courier.queueing] = [undefined, false];
    if (queues.size) need = Math.min(...queues.values()) ? "busy" : "next";
    const drawn = this.#triesLeft > 0 && queues.size <= REDRAWS && (await selection.next(need));
    if (drawn) return drawn;
    for (const [name] of [...queues].sort((one, other) => one[1] - other[1])) {
      queues.delete(name);
      const result = await this.#trials.again(name);
      if (!(result instanceof Error)) {
        [courier.queueing, selection.drawn] = [true, name];
        return result;
      }
      await this.#trials.failed(name, result);
    }
    return this.#refused ? undefined : selection.next("failed");
  }

  /** Returns why another node should be tried, or the answer for the app, or else throws. */
  async #judgeFailure(node: VerifiedNode, error: unknown): Promise<Need | NodeAnswer> {
    const { flowing, tokenless } = this.#courier;
    const final = error instanceof RelayDown || error instanceof MayHaveRun;
    if (final || !(error instanceof UndersealError)) throw error;
    if (tokenless && this.#refused) return this.#refused;
    const ours = [StateError, ConfigError, Refusal].some((kind) => error instanceof kind);
    if (flowing || tokenless || ours) throw error;
    this.#trials.verifier.cache.forget(node); // Even with no time left, so it is challenged again.
    if (this.#trials.deadline.passed) throw error;
    await this.#trials.failed(node.name, error);
    this.#queues.delete(node.name);
    return this.#refused ? "declined" : "failed";
  }

  /** Returns why another node should be tried, or the answer if it is the app's. */
  async #judge(answer: NodeAnswer): Promise<Need | NodeAnswer> {
    const [trials, { name }, { status, code, queue }] = [this.#trials, answer.node, answer.head];
    const soon = () => trials.deadline.within(trials.verifier.relay.patience());
    if (code === Code.BUSY && !this.#courier.queueing) {
      this.#queues.set(name, queue ?? 0);
      await answer.preload(soon());
      answer.close();
      return "busy";
    }
    const overloaded = !code && (status === 429 || status === 503);
    const [crashed, notHere] = [code === Code.BACKEND_FAILED, isAmong(NOT_HERE, code)];
    const unable = code && (status === 503 || notHere || isAmong(UNABLE, code));
    if (!overloaded && !crashed && !unable) return answer;
    if (notHere) trials.verifier.cache.forget(answer.node);
    await trials.failed(name, undefined, notHere);
    await answer.preload(soon());
    // A challenge brings the manifest that withdrew it, and names the check that now fails.
    const result = code === Code.WITHDRAWN && (await trials.again(name));
    if (result instanceof Error) {
      await trials.failed(name, result);
      answer.close();
      return "failed";
    }
    if (answer.accepted) this.#courier.token = undefined;
    if (overloaded) this.#modelErrors++;
    // The prompt itself may be what crashed it.
    if (crashed || this.#modelErrors > REDRAWS) {
      this.#triesLeft = Math.min(this.#triesLeft, Number(crashed));
      if (this.#triesLeft <= 0) this.#queues.clear();
    }
    this.#refused?.close();
    [this.#refused, this.#courier.hurried] = [answer, true];
    return "declined";
  }
}
