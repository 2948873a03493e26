/** C2SP tlog-policy: the logs that are trusted, their witnesses, and how many must cosign. */

import { ConfigError, FormatError } from "../errors.ts";
import { excerpt, toHex } from "../formats/bytes.ts";
import { parseKey, type Verifier } from "./keys.ts";
import { decimal } from "./text.ts";

export interface LogPolicy {
  readonly logs: Verifier[];
  readonly witnesses: Map<string, Verifier>;
  readonly groups: Map<string, { threshold: number; members: string[] }>; // After its members.
  readonly quorums: string[];
}

export function parsePolicy(text: string): LogPolicy {
  const policy: LogPolicy = { logs: [], witnesses: new Map(), groups: new Map(), quorums: [] };
  const { logs, witnesses, groups, quorums } = policy;
  const used = new Set(["name none"]);

  function once(what: string, problem: string): void {
    if (used.has(what)) throw new FormatError(problem);
    used.add(what);
  }

  function newKey(vkey: string, role: "log" | "witness"): Verifier {
    const key = parseKey(vkey, role);
    once(`${role} ${toHex(key.public)}`, `another ${role} has the same public key`);
    return key;
  }

  function newName(name: string): string {
    once(`name ${name}`, `the name ${name} is taken`);
    return name;
  }

  function defined(name: string): string {
    if (!witnesses.has(name) && !groups.has(name)) {
      throw new FormatError(`no earlier line defines ${name}`);
    }
    return name;
  }

  function add(line: string): void {
    // eslint-disable-next-line no-control-regex
    if (/[\x00-\x08\x0b-\x1f\x7f]/.test(line))
      throw new FormatError("it holds a control character");
    const [word = "#", first = "", second = "", ...rest] = line.match(/[^ \t]+/g) ?? [];
    if (word === "log" && !rest.length) {
      logs.push(newKey(first, "log"));
    } else if (word === "witness" && rest.length <= 1) {
      witnesses.set(newName(first), newKey(second, "witness"));
    } else if (word === "group") {
      const threshold =
        second === "any" ? 1 : second === "all" ? rest.length : decimal(second, "the threshold");
      if (threshold < 1 || threshold > rest.length) {
        throw new FormatError(
          `the threshold must be from 1 to ${rest.length}, the number of members`,
        );
      }
      for (const name of rest) once(`member ${defined(name)}`, `${name} would vote twice`);
      groups.set(newName(first), { threshold, members: rest });
    } else if (word === "quorum" && !second) {
      quorums.push(first === "none" ? first : defined(first));
    } else if (!word.startsWith("#")) {
      throw new FormatError(
        "expected `log VKEY [URL]`, `witness NAME VKEY [URL]`, " +
          "`group NAME NUMBER|any|all MEMBER...` or `quorum NAME`",
      );
    }
  }

  text.split("\n").forEach((line, at) => {
    try {
      add(line);
    } catch (error) {
      throw error instanceof FormatError
        ? new ConfigError(`line ${at + 1} of the log policy: ${excerpt(error.message)}`)
        : error;
    }
  });
  if (quorums.length !== 1) throw new ConfigError("the log policy needs exactly one `quorum` line");
  return policy;
}

/** Returns the latest time since which a quorum has cosigned, if one has. */
export function quorumTime(
  policy: LogPolicy,
  times: Iterable<readonly [string, number]>,
): number | undefined {
  const met = new Map(times);
  for (const [name, { threshold, members }] of policy.groups) {
    const votes = members.flatMap((member) => met.get(member) ?? []).sort((a, b) => b - a);
    if (votes.length >= threshold) met.set(name, votes[threshold - 1]!);
  }
  return met.get(policy.quorums[0]!);
}

/** Whether two quorums can share none but the `dishonest` witnesses, and so cosign two histories. */
export function splits(policy: LogPolicy, dishonest: Iterable<string>): boolean {
  const both = new Set(dishonest); // What can count on both sides.
  for (const [name, { threshold, members }] of policy.groups) {
    const twice = members.filter((member) => both.has(member)).length;
    if (2 * threshold <= members.length + twice) both.add(name);
  }
  return both.has(policy.quorums[0]!);
}
