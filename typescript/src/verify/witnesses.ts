/** What a service file demands of a checkpoint: its one log, and a quorum of recent cosignatures. */

import { ConfigError, FormatError } from "../errors.ts";
import { excerpt, grouped } from "../formats/bytes.ts";
import type { LogTrust } from "../generated/records.ts";
import { CLOCK_SKEW, LONGEST_MAX_AGE, PUBLIC } from "../generated/tlog.ts";
import { identity, parseKey, type Verifier, verifyNote } from "../tlog/keys.ts";
import { type Checkpoint, type Note, parseCheckpoint, parseNote } from "../tlog/note.ts";
import { type LogPolicy, parsePolicy, quorumTime, splits } from "../tlog/policy.ts";
import { byTheClock, rfc3339 } from "./dates.ts";

const policies = new WeakMap<LogTrust, LogPolicy>();

export function policyOf(trust: LogTrust): LogPolicy {
  const policy = policies.get(trust) ?? parsePolicy(trust.policy);
  // Two logs have no common order, so a release revoked in one could live on in the other.
  if (policy.logs.length !== 1)
    throw new ConfigError("the log policy needs exactly one `log` line");
  if (policy.quorums[0] === "none") {
    throw new ConfigError(
      "the log policy says `quorum none`, but only witnesses show that a checkpoint is recent, " +
        "so no revocation would ever take effect; name a witness or a group",
    );
  }
  for (const name of trust.own_witnesses) {
    if (!policy.witnesses.has(name)) {
      throw new ConfigError(`own_witnesses names ${excerpt(name)}, which is not in the log policy`);
    }
  }
  policies.set(trust, policy);
  return policy;
}

/** The vkey of the service's one log. */
export function logKey(trust: LogTrust): string {
  return policyOf(trust).logs[0]!.vkey;
}

/** Returns the checkpoint after checking the log's signature, but no witness's. */
export function openCheckpoint(note: Note, trust: LogTrust): Checkpoint {
  const key = policyOf(trust).logs[0]!;
  verifyNote(key, note);
  const opened = parseCheckpoint(note);
  if (opened.origin !== key.name)
    throw new FormatError(`the checkpoint's origin is not ${key.name}`);
  return opened;
}

/** Returns when each witness cosigned. One bad line by a known key fails the whole note. */
function cosignatures(note: Note, policy: LogPolicy): (readonly [string, number])[] {
  return [...policy.witnesses]
    .filter(([, key]) => note.signatures.has(key.line))
    .map(([name, key]) => [name, verifyNote(key, note)]);
}

function suffice(policy: LogPolicy, names: readonly string[]): boolean {
  const times = names.map((name) => [name, 1] as const);
  return quorumTime(policy, times) !== undefined;
}

/** Requires that the recent cosignatures alone make a quorum. `expires` is its last second. */
export function quorum(note: Note, trust: LogTrust, now: number) {
  const policy = policyOf(trust);
  const times = cosignatures(note, policy);
  const oldest = Math.max(now - trust.max_age, 1); // The time 0 claims no freshness.
  const recent = times.filter(([, time]) => oldest <= time && time <= now + CLOCK_SKEW);
  const since = quorumTime(policy, recent);
  if (since === undefined) throw new FormatError(shortfall(times, trust, now));
  const names = recent.map(([name]) => name).filter((name) => !trust.own_witnesses.includes(name));
  const own = recent.length - names.length;
  if (own) names.push(`${own} of the publisher's own witnesses (not independent)`);
  const alone = suffice(policy, trust.own_witnesses)
    ? "; the publisher alone can make a quorum"
    : "";
  return { expires: since + trust.max_age, summary: `cosigned by ${names.join(", ")}${alone}` };
}

function shortfall(times: (readonly [string, number])[], trust: LogTrust, now: number): string {
  const since = quorumTime(policyOf(trust), times);
  if (since === undefined) {
    const names = times.map(([name]) => name).join(", ");
    return `too few witnesses cosigned the checkpoint (it has ${names || "none"})`;
  }
  const latest = Math.max(...times.map(([, time]) => time));
  return since < now - trust.max_age
    ? `the checkpoint went stale at ${rfc3339(since + trust.max_age + 1)}${byTheClock(now)}`
    : `the checkpoint was cosigned in the future, at ${rfc3339(latest)}${byTheClock(now)}`;
}

/** Whether a checkpoint's cosignatures make a quorum, however old they are. */
export function everMet(checkpoint: string, trust: LogTrust): boolean {
  const policy = policyOf(trust);
  try {
    return quorumTime(policy, cosignatures(parseNote(checkpoint), policy)) !== undefined;
  } catch {
    return false;
  }
}

/**
 * Says what the publisher alone could do under these rules, if anything. A witness is independent
 * if it is public or the app has `named` it: the publisher writes the service file.
 */
export function publisherCould(trust: LogTrust, named: readonly Verifier[]): string | undefined {
  const policy = policyOf(trust);
  const known = [...PUBLIC.map((vkey) => parseKey(vkey, "witness")), ...named].map(identity);
  const others = [...policy.witnesses]
    .filter(([, key]) => !known.includes(identity(key)))
    .map(([name]) => name);
  if (suffice(policy, others)) {
    return (
      "the log's quorum can be met with no witness that this app knows to be independent, " +
      "so the publisher could show it a release that nobody else sees"
    );
  }
  if (splits(policy, others)) {
    return (
      "the log can have two quorums that share no witness that this app knows to be " +
      "independent, so the publisher could show it a release that nobody else sees"
    );
  }
  return trust.max_age > LONGEST_MAX_AGE
    ? `cosignatures count for ${grouped(trust.max_age)} seconds, which is over a day, so the ` +
        "publisher could keep a revocation from this app for that long"
    : undefined;
}
