/** One request from start to end: minimise it, and deliver it to a verified node. */

import { ConfigError, TokenError, type UndersealError } from "../errors.ts";
import { reason } from "../formats/bytes.ts";
import type { Model, Service, TokenKeys } from "../generated/records.ts";
import { DEFAULT_TIMEOUT, KEYS_WAIT, SURVEY_OUTAGE } from "../generated/session.ts";
import { Deadline, LONG_AGO, posixTime } from "../io/deadline.ts";
import { ignoring } from "../io/tasks.ts";
import type { Transport } from "../io/transport.ts";
import * as minimal from "../minimal/index.ts";
import type { Options } from "../options.ts";
import { storedAccount } from "../state/credit.ts";
import { Records, type Store } from "../state/store.ts";
import type { TokenSettings } from "../tokens/index.ts";
import type { TokenSource } from "../tokens/source.ts";
import { relaysOf, trustOf } from "../verify/index.ts";
import { Ahead } from "./ahead.ts";
import type { NodeAnswer } from "./answer.ts";
import type { Prompt } from "./courier.ts";
import { Delivery } from "./delivery.ts";
import { KeptDraws } from "./kept.ts";
import { isKept, Leases } from "./leases.ts";
import { modelsOf } from "./models.ts";
import { NodeCache } from "./node-cache.ts";
import { Relay } from "./relay.ts";
import type { Report } from "./report.ts";
import { Roster } from "./roster.ts";
import { Survey } from "./survey.ts";
import { Trials } from "./trials.ts";
import { Verifier } from "./verifier.ts";

/** What a session needs of the place where it runs. */
export interface Platform {
  readonly store: Store;
  /** Returns a new set of connections. */
  transport(): Transport;
}

export interface AppRequest {
  readonly method: string;
  readonly target: string;
  readonly fields: [string, string][];
  readonly body: Uint8Array;
  readonly signal: AbortSignal | undefined;
}

/** A node's answer, with what must be done to it on the way to the app. */
export interface Delivered {
  readonly answer: NodeAnswer;
  readonly model: Model;
  readonly call: minimal.Call;
  /** The node was asked to keep the conversation. */
  readonly cache: boolean;
  /** Gets a stream's whole events, or else all of the answer. */
  readonly rewrite?: ((data: Uint8Array) => Uint8Array) | undefined;
}

export class Session {
  readonly #timeout: number;
  readonly #cache: NodeCache;
  readonly #verifier: Verifier;
  readonly #roster: Roster;
  readonly #ahead: Ahead;
  readonly #memory = new minimal.Memory();
  readonly #leases: Leases | undefined;
  readonly #stop = new AbortController();
  readonly #tokens: (() => Promise<TokenSource>) | undefined;
  readonly #kept = new KeptDraws();
  readonly service: Service;
  readonly #options: Options;

  constructor(service: Service, options: Options, platform: Platform) {
    this.service = service;
    this.#options = options;
    this.#leases = options.cache ? new Leases() : undefined;
    const records = new Records(platform.store, service.log);
    const background = { signal: this.#stop.signal, background: true };
    const relay = () => new Relay(relaysOf(service), platform.transport());
    const accountOf = (model: string) => storedAccount(records, model);
    this.#timeout = (options.timeout ?? 1000 * DEFAULT_TIMEOUT) / 1000;
    this.#cache = new NodeCache(service, records, trustOf(options));
    this.#verifier = new Verifier(this.#cache, relay());
    this.#roster = new Roster(accountOf, service.min_nodes, options.allowSharedCache ?? false);
    const unattended = new Verifier(this.#cache, relay(), 0);
    this.#ahead = new Ahead(this.#roster, unattended, background);
    if (service.issuer === null) return;
    this.#tokens = loadTokens({
      issuer: service.issuer,
      apiKey: options.apiKey?.trim() ?? "",
      records: options.trustIssuer ? undefined : records,
      transport: platform.transport(),
      background,
      keys: () => freshKeys(unattended, Deadline.in(KEYS_WAIT, background)),
    });
  }

  /** Returns a node's answer, or JSON that the device makes itself. It throws a `Refusal` too. */
  async request(request: AppRequest): Promise<Delivered | Uint8Array> {
    const deadline = this.#deadline(request.signal);
    const asked = minimal.parse(request.method, request.target, request.fields, request.body);
    if (asked instanceof minimal.Listing) {
      return minimal.listing(
        asked.path,
        ...(await modelsOf(this.#verifier, this.#roster, deadline)),
      );
    }
    if (asked.path === "/api/show") {
      const [models] = await modelsOf(this.#verifier, this.#roster, deadline);
      return minimal.description(asked.model, models);
    }
    const [call, recorder] = this.#memory.recall(asked);
    const record = recorder && ((data: Uint8Array) => recorder.feed(data));
    const rewrite = call.wantsFloats ? minimal.asFloats : record;
    return { ...(await this.#deliver(call, request, deadline)), rewrite };
  }

  /** Challenges every node. The error, if any, is what a prompt would now meet. */
  report(signal?: AbortSignal): Promise<[Report, UndersealError | undefined]> {
    const surveyor = new Verifier(this.#cache, this.#verifier.relay, SURVEY_OUTAGE);
    return new Survey(surveyor, this.#deadline(signal)).report(!!this.#leases);
  }

  /** Ends the leases, and the work in the background. Answers that are under way go on. */
  close(): void {
    this.#stop.abort();
    this.#memory.clear();
    const { relay } = this.#verifier;
    relay.transport.expireIdle();
    void this.#leases?.close(relay).then(() => relay.transport.expireIdle());
  }

  #deadline(signal: AbortSignal | undefined): Deadline {
    if (this.#stop.signal.aborted) throw new ConfigError("this client has been closed");
    return Deadline.in(this.#timeout, { signal });
  }

  async #deliver(call: minimal.Call, request: AppRequest, deadline: Deadline): Promise<Delivered> {
    const trials = new Trials(this.#roster, this.#verifier, call.model, deadline);
    const lease = this.#leases?.turn(call);
    const prompt: Prompt = {
      call,
      lease,
      leases: this.#leases,
      mode: this.#options.hold || !call.stream ? "hold" : "stream",
      timeout: this.#timeout,
      token: (keys) => this.#token(keys),
      left: () => this.#ahead.used(),
    };
    const delivery = new Delivery(trials, prompt, this.#kept.take(call, request.body));
    try {
      const answer = await delivery.answer();
      const model = answer.node.models.get(trials.model)!;
      return { answer, call, model, cache: !!lease && isKept(model, call.path) };
    } catch (error) {
      if (delivery.kept) this.#kept.put(call, request.body, delivery.kept);
      throw error;
    }
  }

  async #token(keys: TokenKeys) {
    if (this.#tokens) return (await this.#tokens()).take(keys);
    throw new TokenError("this service asks for tokens, but its file names no issuer");
  }
}

/** Starts to load the code for tokens. If a page could not get it, the next prompt tries again. */
function loadTokens(settings: TokenSettings): () => Promise<TokenSource> {
  let loading: Promise<TokenSource> | undefined;
  const load = () =>
    (loading ??= import("../tokens/index.ts").then(
      ({ startTokens }) => startTokens(settings),
      (error: unknown) => {
        loading = undefined;
        throw new TokenError(`the code for tokens did not load: ${reason(error)}`);
      },
    ));
  load().catch(ignoring(TokenError));
  return load;
}

/** Returns the stored manifest's token keys while it is fresh, or else verifies a node. */
async function freshKeys(verifier: Verifier, deadline: Deadline): Promise<TokenKeys | null> {
  const stored = await verifier.cache.history.newest();
  const fresh = stored && posixTime() <= stored.expires;
  return (fresh ? stored : (await verifier.anyNode(LONG_AGO, deadline)).head).manifest.tokens;
}
