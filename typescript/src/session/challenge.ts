/** One challenge from end to end: the nonce, the evidence, the log's files and the checks. */

import { type Check, FormatError, NetworkError, RelayError, VerificationError } from "../errors.ts";
import { VERSION } from "../generated/challenge.ts";
import { Code, LOG_PREFIX, MAX_EVIDENCE, MAX_ROSTER } from "../generated/protocol.ts";
import type { Head, Quote, Service } from "../generated/records.ts";
import { MAX_TILE_ROUNDS, RESEALS } from "../generated/session.ts";
import { type Deadline, moment, posixTime } from "../io/deadline.ts";
import { ignoring } from "../io/tasks.ts";
import { seal, sealChallenge } from "../ohttp/seal.ts";
import type { History } from "../state/history.ts";
import type { TwinWatch } from "../state/twins.ts";
import {
  admit,
  type Appraisal,
  appraise,
  askForRoster,
  helpedBy,
  inflate,
  type KeyConfig,
  MissingTiles,
  type Parts,
  type Passed,
  requireCurrent,
  sightingOf,
  type Trust,
  unpack,
  type VerifiedNode,
  withRoster,
} from "../verify/index.ts";
import { isBroken, RelayDown } from "./relay-errors.ts";
import type { Relay } from "./relay.ts";
import { SealedResponse } from "./sealed-response.ts";

/** Of the last full answer that passed. It is never stored: a planted part would be a mark. */
interface Held {
  readonly parts: Parts;
  readonly quote: Quote;
}

/** Whom a challenge goes to, and by when it must be over. */
interface Asking {
  readonly relay: Relay;
  readonly name: string;
  readonly deadline: Deadline;
}

export class Challenger {
  #held: Held | undefined;
  readonly #met = new Set<string>();
  readonly #service: Service;
  readonly #history: History;
  readonly #twins: TwinWatch;
  readonly #trust: Trust;
  readonly #forgetAll: () => void;

  constructor(
    service: Service,
    history: History,
    twins: TwinWatch,
    trust: Trust,
    forgetAll: () => void,
  ) {
    this.#service = service;
    this.#history = history;
    this.#twins = twins;
    this.#trust = trust;
    this.#forgetAll = forgetAll;
  }

  /** Returns the node if it passes every check, and throws otherwise. `found` gets those it passed. */
  async verify(asking: Asking, found: Map<Check, string>): Promise<VerifiedNode> {
    const passed: Passed = (check, detail) => found.set(check, detail);
    // Only a node's first challenge is brief. Otherwise a host could plant a part with one user,
    // answer briefly from one twin alone, and send all who lack that part on to another.
    if (this.#held && !this.#met.has(asking.name)) {
      // A fault may lie in what was filled in.
      const brief = this.#challenge(asking, this.#held, passed);
      const node = await brief.catch(ignoring(VerificationError));
      if (node) return node;
      found.clear();
    }
    return this.#challenge(asking, undefined, passed);
  }

  async #challenge(asking: Asking, held: Held | undefined, passed: Passed): Promise<VerifiedNode> {
    const { nonce, evidence, parts, sent, received } = await ask(asking, held);
    const now = posixTime();
    const appraisal = await appraise(evidence, nonce, this.#service, now, passed, this.#trust);
    let newest = await this.#observe(asking, appraisal, now);
    passed("consistency", "the log extends, or is part of, the one that this client saw before");
    newest = await this.#withRoster(asking, appraisal, newest, now);
    const node = await admit(asking.name, appraisal, newest, this.#service, now, passed);
    // Only now: a relay could show a run of other software on the same chip.
    await this.#twins.observe(node.hardwareId, sightingOf(appraisal, newest, sent, received));
    // The host can draw out the log's files until the evidence has expired.
    requireCurrent("the evidence", [0, node.expires + 1], "freshness", posixTime());
    this.#met.add(asking.name);
    if (!held) this.#held = { parts, quote: evidence.quote };
    return node;
  }

  async #observe(asking: Asking, appraisal: Appraisal, now: number): Promise<Head> {
    let { head } = appraisal;
    const tiles = new Map<string, Uint8Array>();
    for (let round = 0; round < MAX_TILE_ROUNDS; round++) {
      let paths;
      try {
        return await this.#history.observe(head, tiles);
      } catch (error) {
        if (!(error instanceof MissingTiles)) throw error;
        paths = error.paths;
      }
      const known = await this.#history.newest();
      const behind = known && known.size >= head.size;
      // It may revoke what is remembered here, even if its tiles never arrive.
      if (!behind) this.#forgetAll();
      const larger = behind ? helpedBy(known, head) : helpedBy(head, known);
      const newer = await this.#withRoster(asking, appraisal, larger, now);
      if (larger.lacks_roster) head = helpedBy(head, newer);
      // Which tile is missing hints at who asks, so only a published release may read it.
      const node = await admit(asking.name, appraisal, newer, this.#service, now, () => undefined);
      for (const path of paths) tiles.set(path, await fetchTile(asking, node, path));
    }
    throw new VerificationError("consistency", "the node's tiles do not complete the proof");
  }

  async #withRoster(asking: Asking, appraisal: Appraisal, head: Head, now: number): Promise<Head> {
    if (!head.lacks_roster) return head;
    const { key, path } = askForRoster(appraisal, head, this.#service, now);
    const compressed = await fetchFile(asking, key, path, "the roster");
    try {
      head = withRoster(head, inflate(compressed, MAX_ROSTER, "the roster"));
    } catch (error) {
      throw error instanceof FormatError ? new VerificationError("node", error.message) : error;
    }
    await this.#history.keepRoster(head);
    return head;
  }
}

async function ask({ relay, name, deadline }: Asking, held: Held | undefined) {
  const challenge = await sealChallenge(held !== undefined);
  const sent = moment();
  let response, data;
  try {
    const reply = await relay.post(name, challenge, deadline);
    response = new SealedResponse(reply, challenge, MAX_EVIDENCE);
    data = await response.readAll(`node ${name}'s evidence`, deadline);
  } catch (error) {
    if (!response && error instanceof RelayError && error.status === 426) {
      throw otherProtocol("a later protocol; upgrade this client");
    }
    if (error instanceof NetworkError && response?.code === Code.NOT_A_CHALLENGE) {
      throw otherProtocol("protocol 1; its operator must upgrade the gateway");
    }
    throw error;
  }
  const received = moment();
  try {
    const [evidence, parts] = unpack(data, held?.parts, held?.quote);
    return { nonce: challenge.nonce, evidence, parts, sent, received };
  } catch (error) {
    throw error instanceof FormatError ? new VerificationError("hardware", error.message) : error;
  }
}

function otherProtocol(which: string): VerificationError {
  return new VerificationError(
    "hardware",
    `this client speaks protocol ${VERSION}, and the node speaks ${which} (unauthenticated)`,
  );
}

async function fetchTile(asking: Asking, node: VerifiedNode, path: string): Promise<Uint8Array> {
  try {
    return await fetchFile(asking, node.key, LOG_PREFIX + path, "a tile of the log");
  } catch (error) {
    if (error instanceof RelayDown || !isBroken(error)) throw error;
    throw new VerificationError("consistency", `the proof is incomplete: ${error.message}`);
  }
}

async function fetchFile(asking: Asking, key: KeyConfig, path: string, what: string) {
  for (let reseals = RESEALS; ; reseals--) {
    const request = await seal(key, "GET", path);
    const reply = await asking.relay.post(asking.name, request, asking.deadline);
    const response = new SealedResponse(reply, request, MAX_EVIDENCE);
    try {
      return await response.readAll(what, asking.deadline);
    } catch (error) {
      if (!(reply.resent && reseals && response.code === Code.REPLAYED)) throw error;
    }
  }
}
