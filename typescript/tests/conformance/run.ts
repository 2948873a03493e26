/** Runs cases of docs/vectors as docs/protocol.md describes. It needs nothing of Node's. */

import { base64 } from "@scure/base";
import { stringify } from "smol-toml";

import { ConfigError, VerificationError } from "../../src/errors.ts";
import { fromHex, utf8 } from "../../src/formats/bytes.ts";
import { fromJson, type Schema } from "../../src/formats/schema.ts";
import * as records from "../../src/generated/records.ts";
import { verifyGpus, verifyQuote } from "../../src/vendors/index.ts";
import { checking } from "../../src/verify/checking.ts";
import * as verifier from "../../src/verify/index.ts";

type Json = Record<string, unknown>;

export interface Case {
  name: string;
  check: string | null;
  edits: { path: string[]; set?: unknown; flip?: number; join?: (string | [number, number])[] }[];
  expected?: Json;
}

export interface Suite {
  input: Json;
  cases: Case[];
}

const typed = <T>(value: unknown, schema: Schema<T>) =>
  fromJson(utf8(JSON.stringify(value)), schema, "the input");

function edited(input: Json, edits: Case["edits"]): Json {
  const result = JSON.parse(JSON.stringify(input)) as Json;
  for (const { path, set, flip, join } of edits) {
    const holder = path.slice(0, -1).reduce((above, key) => above[key] as Json, result);
    const key = path.at(-1)!;
    const old = holder[key] as string;
    if (join) holder[key] = join.map((p) => (typeof p === "string" ? p : old.slice(...p))).join("");
    else if (flip === undefined) holder[key] = structuredClone(set);
    else holder[key] = base64.encode(base64.decode(old).map((byte, at) => byte ^ +(at === flip)));
  }
  return result;
}

async function node(given: Json, now: number): Promise<Json> {
  const service = verifier.parseService(stringify(given.service));
  const options = (given.trust ?? {}) as Json;
  const trust = verifier.trustOf({
    allowSimulated: options.allow_simulated,
    trustOperator: options.trust_operator,
    trustPublisher: options.trust_publisher,
    witnesses: options.witnesses,
  } as verifier.TrustOptions);
  const offered = Object.entries((given.tiles ?? {}) as Record<string, string>);
  const tiles = new Map(offered.map(([path, tile]) => [path, base64.decode(tile)]));
  const then = given.seen_policy
    ? { ...service.log, policy: given.seen_policy as string }
    : service.log;
  let known;
  for (const seen of given.seen as unknown[]) {
    const head = verifier.verifyLog(typed(seen, records.LogEvidence), then, now);
    known = verifier.observe(known, head, tiles, then).remembered;
  }
  const evidence = await checking("hardware", () =>
    "parcel" in given
      ? verifier.unpack(base64.decode(given.parcel as string))[0]
      : typed(given.evidence, records.Evidence),
  );
  const [nonce, passed] = [fromHex(given.nonce as string), () => {}];
  const appraisal = await verifier.appraise(evidence, nonce, service, now, passed, trust);
  const { newest } = verifier.observe(known, appraisal.head, tiles, service.log);
  const found = await verifier.admit(given.node as string, appraisal, newest, service, now, passed);
  return {
    hardware_id: found.hardwareId,
    release: found.release.name,
    models: [...found.models.keys()],
    key_id: found.key.keyId,
    expires: found.expires,
    trusted: found.trusted.map((each) => each.party),
    token_keys: found.head.manifest.tokens?.keys.length ?? 0,
  };
}

/** Real evidence is no whole node's: it is a quote, or a GPU's token. */
async function part(given: Json, now: number): Promise<Json> {
  const service = {
    hardware: typed(given.policy ?? {}, records.Policy),
    simulated: null,
  } as records.Service;
  if (given.token) {
    const [token, nonce] = [typed(given.token, records.GpuToken), fromHex(given.nonce as string)];
    return { ...(await checking("gpu", () => verifyGpus(token, nonce, service, now))) };
  }
  const quote = typed(given.quote, records.Quote);
  const machine = await checking("hardware", () => verifyQuote(quote, service, now));
  return { hardware_id: machine.hardwareId, expires: machine.expires };
}

/** Says how the client's verdict differs from the case's, if it does. */
export async function deviation(input: Json, wanted: Case): Promise<string | undefined> {
  const given = edited(input, wanted.edits);
  let [check, found, why]: [string | null, Json, string] = [null, {}, ""];
  try {
    found = await (given.service ? node : part)(given, given.now as number);
  } catch (error) {
    why = String(error);
    if (error instanceof VerificationError) check = error.check;
    else check = error instanceof ConfigError ? "config" : "crash";
  }
  if (check !== wanted.check) return `${wanted.name}: ${check} for ${wanted.check} ${why}`;
  const wrong = Object.entries(wanted.expected ?? {}).find(
    ([key, value]) => JSON.stringify(found[key]) !== JSON.stringify(value),
  );
  return wrong && `${wanted.name}: ${wrong[0]} is ${JSON.stringify(found[wrong[0]])}`;
}
