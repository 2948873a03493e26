/**
 * Takes one prompt to a node that is drawn already: a token, the seal, and the start of the answer.
 *
 *     the relay as a whole fails      wait, and send the same bytes again
 *     those bytes were seen before    seal them anew, if this side may have sent them twice
 *     the node's key is stale         verify it again, and send to it once more
 */

import type { Mode } from "../cover/unshaper.ts";
import { NetworkError, RelayError, Timeout, UndersealError } from "../errors.ts";
import { CODING } from "../generated/cover.ts";
import {
  Code,
  MAX_STREAMED_ANSWER,
  MAX_WHOLE_ANSWER,
  NO_QUEUE,
  QUEUE_FIELD,
} from "../generated/protocol.ts";
import type { Moment, TokenKeys } from "../generated/records.ts";
import { RESEALS, SILENCE_TIMEOUT } from "../generated/session.ts";
import { LONG_AGO, moment, monotonic } from "../io/deadline.ts";
import type { Call } from "../minimal/index.ts";
import { seal, type Sealed } from "../ohttp/seal.ts";
import type { MustRest } from "../tokens/purses.ts";
import type { VerifiedNode } from "../verify/index.ts";
import { NodeAnswer } from "./answer.ts";
import { Lag } from "./lag.ts";
import type { Leases, LeaseTurn } from "./leases.ts";
import { isBroken, KeyRejected, NodeDown, Silent } from "./relay-errors.ts";
import { patiently, uploadTime } from "./relay.ts";
import { SealedResponse } from "./sealed-response.ts";
import type { Trials } from "./trials.ts";

/** What the app asked for. */
export interface Prompt {
  readonly call: Call;
  readonly mode: Mode;
  readonly lease: LeaseTurn | undefined;
  readonly leases: Leases | undefined;
  /** In seconds. */
  readonly timeout: number;
  /** Gives an Authorization value, or else the rest that the wallet needs first. */
  token(keys: TokenKeys): Promise<string | MustRest>;
  /** Is called each time a copy has reached its node. */
  left(): void;
}

/** Another copy must not be sent, since the first may have run. */
export class MayHaveRun extends RelayError {}

/** The node's sealed word that it replaced its keys, and did not run the request. */
class KeyDropped extends NetworkError {}

interface Copy {
  readonly node: VerifiedNode;
  readonly sealed: Sealed;
  /** No run can have opened it before. */
  readonly made: Moment;
}

export class Courier {
  token: string | undefined;
  lag: Lag | undefined;
  /** A failure after which the prompt may have run. */
  doubt: UndersealError | undefined;
  /** The node may put the prompt in its queue. */
  queueing = false;
  /** The app can have another node's refusal now, so no rest is waited for. */
  hurried = false;
  /** Frames came on time until the end, so the relay held nothing back. */
  flowing = false;
  /** When the last copy left. */
  posted = 0;
  /** No token came in time, for which no node is to blame. */
  tokenless = false;
  #copy: Copy | undefined; // Sent again as it is, until a reply to it begins.
  #sent = false; // To this node.
  #resent = false; // The last copy's bytes may have gone out more than once.
  #reseals: number = RESEALS;
  readonly #trials: Trials;
  readonly #prompt: Prompt;

  constructor(trials: Trials, prompt: Prompt) {
    this.#trials = trials;
    this.#prompt = prompt;
  }

  /** Sends to one node, and once more if it turns out to have new keys. */
  async sendTo(node: VerifiedNode): Promise<NodeAnswer> {
    const trials = this.#trials;
    [this.#sent, this.#copy] = [false, undefined];
    try {
      return await patiently(() => this.#send(node), trials.deadline);
    } catch (refusal) {
      const rekeyed = refusal instanceof KeyRejected || refusal instanceof KeyDropped;
      if (!rekeyed && !(refusal instanceof NodeDown && trials.alone)) throw refusal;
      trials.verifier.cache.forget(node);
      this.lag = this.#copy = undefined;
      // At first, evidence that another request fetched meanwhile will do.
      for (const since of [LONG_AGO, monotonic()]) {
        const again = await trials.again(node.name, since);
        if (again instanceof Error) throw again;
        if (!again.holdsKeysOf(node)) return patiently(() => this.#send(again), trials.deadline);
      }
      throw refusal;
    }
  }

  async #send(drawn: VerifiedNode): Promise<NodeAnswer> {
    const node = await this.#ready(drawn);
    const kept = this.#copy?.node === node ? this.#copy : undefined;
    const copy = (this.#copy = kept ?? (await this.#seal(node)));
    [this.#sent, this.#resent] = [true, kept !== undefined];
    const answer = await this.#exchange(copy);
    const { status, code } = answer.head;
    if (status === 200) {
      this.#trials.verifier.cache.twins.served(node.hardwareId, node.run, copy.made, moment());
    }
    const seen = code === Code.REPLAYED || code === Code.TOKEN_SPENT;
    if (!seen && code !== Code.DRAINING && code !== Code.STALE_KEY) return answer;
    answer.close();
    if (code === Code.DRAINING) throw new NodeDown(`node ${node.name} is stopping`, status);
    if (code === Code.STALE_KEY) {
      throw new KeyDropped(`node ${node.name} replaced its keys while the request travelled`);
    }
    if (code === Code.REPLAYED && this.#resent && this.#reseals-- > 0) return this.#send(node);
    throw new MayHaveRun(
      `node ${node.name} had seen this request or its token before (${code}): the relay may have ` +
        "sent it twice, and the first copy may have run",
    );
  }

  /** Takes a token if one is due, and sees that no wait has outlasted the verification. */
  async #ready(node: VerifiedNode): Promise<VerifiedNode> {
    for (let waited = this.#sent; ; waited = false) {
      const keys = node.head.manifest.tokens;
      if (keys && !this.token) {
        // A request that the table refuses must cost no token.
        this.#prompt.call.minimal(node.models.get(this.#trials.model)!);
        this.tokenless = true;
        this.token = await this.#restedToken(keys);
        this.tokenless = this.#trials.deadline.passed;
      } else if (!waited) return node;
      const result = await this.#trials.again(node.name);
      if (result instanceof Error) throw result;
      node = result;
    }
  }

  async #restedToken(keys: TokenKeys): Promise<string> {
    const { deadline } = this.#trials;
    // The model needs time too.
    for (let spare = this.#prompt.timeout / 2; ;) {
      const taken = await deadline.race(this.#prompt.token(keys), "no token could be had in time");
      if (typeof taken === "string") return taken;
      spare -= taken.seconds;
      if (this.hurried || spare < 0 || monotonic() + taken.seconds >= deadline.at) throw taken;
      await deadline.sleep(taken.seconds);
    }
  }

  async #seal(node: VerifiedNode): Promise<Copy> {
    const { call, mode, lease } = this.#prompt;
    const model = node.models.get(this.#trials.model)!;
    const [own, body] = call.minimal(model);
    const fields: [string, string][] = [...own, [CODING, mode]];
    if (!this.queueing && !this.#trials.alone) fields.push([QUEUE_FIELD, NO_QUEUE]);
    if (lease) fields.push(...lease.fields(node, model));
    if (this.token && node.head.manifest.tokens) fields.push(["authorization", this.token]);
    return { node, sealed: await seal(node.key, "POST", call.path, fields, body), made: moment() };
  }

  async #exchange({ node, sealed }: Copy): Promise<NodeAnswer> {
    const [{ deadline, alone, verifier }, { call, mode, timeout }] = [this.#trials, this.#prompt];
    // Sending would fail at once, and the node get the blame.
    if (deadline.passed) {
      throw new Timeout("the time ran out in verifying the node or fetching a token");
    }
    const patience = alone ? SILENCE_TIMEOUT : verifier.relay.patience();
    this.posted = monotonic();
    const lag = (this.lag = new Lag(sealed.bytes.length, mode).wait());
    const reply = await verifier.relay.post(node.name, sealed, deadline, alone).catch((error) => {
      if (error instanceof UndersealError) this.doubt = error;
      throw error;
    });
    lag.got(0);
    this.#resent ||= reply.resent;
    this.#copy = undefined;
    this.#prompt.left();
    // Twice the answer's limit leaves room for filler.
    const limit = 2 * (call.stream ? MAX_STREAMED_ANSWER : MAX_WHOLE_ANSWER);
    const response = new SealedResponse(reply, sealed, limit);
    const answer = new NodeAnswer(node, call.path, response, lag, timeout);
    try {
      await answer.start(deadline, patience, uploadTime(sealed), mode === "hold");
      return answer;
    } catch (error) {
      if (!isBroken(error)) {
        this.flowing = !!deadline.caller.signal?.aborted && answer.accepted && !lag.stalled;
        throw error;
      }
      this.doubt = error;
      this.flowing = answer.ending !== "lost" && !(error instanceof Silent);
      if (this.flowing) throw error;
      // Another copy could only be refused.
      if (answer.accepted && this.token) {
        throw new MayHaveRun(`${error.message}; the prompt may have run`);
      }
      const blamed = await verifier.relay.blame(error, deadline);
      throw blamed === error || this.#reseals-- > 0 ? blamed : error;
    }
  }
}
