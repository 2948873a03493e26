/**
 * The client's checks on a node's evidence, numbered as in docs/protocol.md.
 *
 *     appraise   1 hardware, 2 freshness, 3 key, 6 log    need only the evidence
 *     observe    7 consistency                            needs state, and picks the manifest
 *     admit      4 release, 5 node, 8 backend, 9 gpu, 10 model
 *
 * Each check throws a `VerificationError` or tells `passed` in plain words what it found.
 */

import { type Check, VerificationError } from "../errors.ts";
import { concat, digest, equal, fromHex, toHex } from "../formats/bytes.ts";
import { CHALLENGE_KEY, decodeList, type KeyConfig } from "../formats/keyconfig.ts";
import { fromJson } from "../formats/schema.ts";
import { XWING } from "../generated/hpke.ts";
import { LOG_PREFIX, MAX_EVIDENCE_AGE, REMOTE, STATEMENT_LABEL } from "../generated/protocol.ts";
import type { Evidence, Head, Model, Release, Service } from "../generated/records.ts";
import { Statement } from "../generated/records.ts";
import { leafHash, rootFromInclusion } from "../tlog/merkle.ts";
import { verifyQuote } from "../vendors/index.ts";
import { bootOf, kindOf } from "../workload/index.ts";
import { verifyBackend, verifyOwnGpus } from "./backends.ts";
import { checking } from "./checking.ts";
import { requireCurrent } from "./dates.ts";
import { verifyLog } from "./log.ts";
import type { Machine } from "./machine.ts";
import { type Reliance, rely, requireHardware, type Trust } from "./trust.ts";
import { publisherCould } from "./witnesses.ts";

export type Passed = (check: Check, detail: string) => void;

const FROM_THE_VERIFIER = Symbol();
const OUTDATED =
  "the service file admits machines that Intel does not rate as up to date, so the operator " +
  "could use a known flaw to read prompts";

/** Fresh evidence of genuine hardware, running software that is not yet identified. */
export interface Appraisal {
  readonly evidence: Evidence;
  readonly machine: Machine;
  readonly statement: Statement;
  readonly key: KeyConfig;
  readonly head: Head;
  readonly trust: Trust;
  readonly trusted: readonly Reliance[];
}

type Admitted = Pick<VerifiedNode, "name" | "head" | "release" | "models" | "expires" | "trusted">;

/** A node that passed every check. A prompt is sealed to nothing else. */
export class VerifiedNode {
  declare readonly name: string;
  declare readonly head: Head;
  declare readonly release: Release;
  declare readonly models: ReadonlyMap<string, Model>;
  declare readonly expires: number;
  declare readonly trusted: readonly Reliance[];
  readonly hardwareId: string;
  readonly run: Uint8Array;
  readonly key: KeyConfig;
  readonly #statement: Statement;

  constructor(token: typeof FROM_THE_VERIFIER, appraisal: Appraisal, admitted: Admitted) {
    if (token !== FROM_THE_VERIFIER) throw new TypeError("only the verifier makes a VerifiedNode");
    Object.assign(this, admitted);
    this.hardwareId = appraisal.machine.hardwareId;
    this.run = appraisal.statement.run;
    this.key = appraisal.key;
    this.#statement = appraisal.statement;
  }

  /** Whether a request sealed for `earlier` could still be opened. */
  holdsKeysOf(earlier: VerifiedNode): boolean {
    const { keys } = earlier.#statement;
    return equal(keys, this.#statement.keys) || this.#statement.retiring.includes(digest(keys));
  }
}

/** Runs the checks that need only the evidence. */
export async function appraise(
  evidence: Evidence,
  nonce: Uint8Array,
  service: Service,
  now: number,
  passed: Passed,
  trust: Trust,
): Promise<Appraisal> {
  // 1.
  requireHardware(trust, service);
  const machine = await checking("hardware", () => verifyQuote(evidence.quote, service, now));
  const trusted = [];
  const lax = service.hardware.tdx_statuses.some((status) => status !== "UpToDate");
  if (lax && machine.measurements.platform === "tdx") {
    trusted.push(rely(trust, service, "operator", OUTDATED, "hardware"));
  }
  passed("hardware", machine.summary);

  // 2.
  const { index, size, path } = evidence.nonce;
  const root = await checking("freshness", () =>
    rootFromInclusion(leafHash(nonce), index, size, path),
  );
  if (!equal(root, machine.reportData.subarray(32))) {
    throw new VerificationError("freshness", "the quote does not answer this client's challenge");
  }

  // 3. Nothing in the statement is read, its expiry included, before the quote vouches for it.
  const binding = digest(concat(fromHex(STATEMENT_LABEL), evidence.statement));
  if (binding !== toHex(machine.reportData.subarray(0, 32))) {
    throw new VerificationError("key", "the keys on offer are not those that the quote binds");
  }
  const statement = await checking("key", () =>
    fromJson(evidence.statement, Statement, "the statement"),
  );
  const key = await checking("key", () => chooseKey(statement));
  requireCurrent("the node's keys", [0, statement.expires], "freshness", now);
  passed("freshness", "the quote was made just now: it answers this client's random challenge");
  const kind = key.kemId === XWING ? "post-quantum X-Wing" : "classical";
  passed("key", `the quote binds the ${kind} key that prompts are sealed to`);

  // 6.
  const head = verifyLog(evidence.log, service.log, now);
  const could = publisherCould(service.log, trust.witnesses);
  if (could) trusted.push(rely(trust, service, "publisher", could, "log"));
  passed("log", head.summary);
  return { evidence, machine, statement, key, head, trust, trusted };
}

/** Runs the checks that need a manifest: that of the newest head that the client has seen. */
export async function admit(
  name: string,
  appraisal: Appraisal,
  newest: Head,
  service: Service,
  now: number,
  passed: Passed,
): Promise<VerifiedNode> {
  const { machine, statement } = appraisal;

  // 4.
  const { release, summary, relied } = identify(appraisal, newest, service, now);
  const trusted = [...appraisal.trusted, ...relied];
  passed("release", summary);

  // 5. The name counts too, or a relay could answer for every node with one machine.
  if (newest.lacks_roster) {
    throw new VerificationError("node", "the roster that the manifest names has not come");
  }
  const listing = newest.manifest.nodes.find((node) => node.name === name);
  if (listing?.hardware_id !== machine.hardwareId) {
    throw new VerificationError("node", `the publisher does not list this machine as ${name}`);
  }
  passed("node", `the publisher lists this machine (${machine.hardwareId.slice(0, 16)}…)`);

  // 8.
  const listed = new Map(release.models.map((model) => [model.name, model]));
  const offered = [...new Set(statement.models)].flatMap((model) => listed.get(model) ?? []);
  const expiries = [release, statement, machine, appraisal.head].map((each) => each.expires);
  const gpus = [];
  const remote = [];
  for (const { name: model, backend } of offered) {
    if (!backend) continue;
    const found = await verifyBackend(appraisal, model, backend, listing, service, now);
    expiries.push(found.expires);
    remote.push(model);
    if (found.gpus) gpus.push(`${model}: ${found.gpus.summary}`);
  }
  if (remote.length) trusted.push(rely(appraisal.trust, service, "operator", REMOTE, "backend"));
  passed(
    "backend",
    remote.length
      ? `the machine behind ${remote.join(", ")} is listed and runs the published software; its ` +
          "quote dates from its boot, and the gateway checks before each prompt that it still holds"
      : "the model runs inside the same measured machine",
  );

  // 9.
  if (release.gpu) {
    const own = await verifyOwnGpus(appraisal, service, now);
    expiries.push(own.expires);
    gpus.push(own.summary);
  }
  passed("gpu", gpus.join("; ") || "the release uses no GPU");

  // 10. Nodes are drawn by what the roster says, so one that served more would get over its share.
  if (statement.models.some((model) => !listed.has(model))) {
    throw new VerificationError("model", "the node offers a model that its release does not list");
  }
  const served = offered.filter(
    (each) => !listing.models.length || listing.models.includes(each.name),
  );
  if (!served.length) {
    throw new VerificationError(
      "model",
      offered.length
        ? "the node offers no model that the roster lists for it"
        : "the node has no verified model server at the moment",
    );
  }
  passed("model", served.map(describe).join("; "));
  return new VerifiedNode(FROM_THE_VERIFIER, appraisal, {
    name,
    head: newest,
    release,
    models: new Map(served.map((model) => [model.name, model])),
    expires: Math.min(now + MAX_EVIDENCE_AGE, ...expiries),
    trusted,
  });
}

/** Says how to ask for `newest`'s roster, of a node that passes check 4. Check 5 needs it. */
export function askForRoster(
  appraisal: Appraisal,
  newest: Head,
  service: Service,
  now: number,
): { key: KeyConfig; path: string } {
  identify(appraisal, newest, service, now);
  return { key: appraisal.key, path: `${LOG_PREFIX}roster/${newest.roster_sha256}` };
}

function chooseKey(statement: Statement): KeyConfig {
  const keys = decodeList(statement.keys);
  if (!keys[0] || keys.some((key) => equal(key.publicKey, CHALLENGE_KEY.publicKey))) {
    throw new VerificationError("key", "the statement has no usable key, or the public one");
  }
  // A relay can record today what it hopes to open later.
  return keys.find((key) => key.kemId === XWING) ?? keys[0];
}

function identify(
  { machine, evidence, trust }: Appraisal,
  newest: Head,
  service: Service,
  now: number,
) {
  const [found] = newest.manifest.releases
    .flatMap((release) => {
      const booted = bootOf(machine, release, evidence.boot);
      return booted ? [{ release, ...booted }] : [];
    })
    .sort((one, other) => other.release.expires - one.release.expires);
  if (!found) {
    throw new VerificationError(
      "release",
      "the node runs software that was never published, or has been withdrawn",
    );
  }
  const { release, image, flaw } = found;
  if (flaw) throw new VerificationError("release", flaw);
  requireCurrent(`release ${release.name}`, [0, release.expires], "release", now);
  const { title, operator_could: could } = kindOf(release);
  return {
    release,
    relied: could ? [rely(trust, service, "operator", could, "release")] : [],
    summary:
      `the node runs the published release ${release.name} ` +
      `(compose file ${release.compose_sha256.slice(0, 16)}…, ${title} ${image})`,
  };
}

function describe({ name, backend, weights_sha256, shared_cache }: Model): string {
  const pinned = !backend || backend.pins_weights;
  const weights = pinned ? `weights ${weights_sha256.slice(0, 16)}…` : "name only";
  const cache = shared_cache ? ", prompt cache shared between users" : "";
  return `the release lists ${name} (${weights}${cache})`;
}
