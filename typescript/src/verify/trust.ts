/** Whom an app trusts. Where one party alone could defeat a check, the app must accept that. */

import { type Check, ConfigError, VerificationError } from "../errors.ts";
import { reason } from "../formats/bytes.ts";
import { isLoopback } from "../formats/urls.ts";
import type { Service } from "../generated/records.ts";
import { parseKey, type Verifier } from "../tlog/keys.ts";
import { relaysOf } from "./service.ts";

export type Party = "operator" | "publisher";

/** A party that the app trusts, and what it could do. */
export interface Reliance {
  readonly party: Party;
  readonly could: string;
}

export interface TrustOptions {
  /** Accepts simulated hardware, which protects nothing, behind a relay that is not on loopback. */
  allowSimulated?: boolean;
  /** Accepts a node whose operator could read prompts. */
  trustOperator?: boolean;
  /** Accepts a log whose publisher alone could show this app a release. */
  trustPublisher?: boolean;
  /** The keys of independent witnesses, beside the public ones that are built in. */
  witnesses?: readonly string[];
}

/** What the app accepts. It never comes from the service file, which is the publisher's. */
export interface Trust {
  readonly simulated: boolean;
  readonly operator: boolean;
  readonly publisher: boolean;
  readonly witnesses: readonly Verifier[];
}

const OPTION = { operator: "trustOperator", publisher: "trustPublisher" } as const;

export function trustOf(options: TrustOptions = {}): Trust {
  function granted(name: Exclude<keyof TrustOptions, "witnesses">): boolean {
    const given = options[name] ?? false;
    // The text "false", from a setting, would count as true.
    if (typeof given !== "boolean") throw new ConfigError(`${name} must be true or false`);
    return given;
  }
  return {
    simulated: granted("allowSimulated"),
    operator: granted("trustOperator"),
    publisher: granted("trustPublisher"),
    witnesses: named(options.witnesses ?? []),
  };
}

function named(vkeys: readonly string[]): Verifier[] {
  try {
    return vkeys.map((vkey) => parseKey(vkey.trim(), "witness"));
  } catch (error) {
    throw new ConfigError(`witnesses takes a list of keys, each NAME+ID+KEY: ${reason(error)}`);
  }
}

/** Refuses simulated hardware, unless the app allows it or every relay is on loopback. */
export function requireHardware(trust: Trust, service: Service): void {
  if (service.simulated && !trust.simulated && !relaysOf(service).every(isLoopback)) {
    throw new VerificationError(
      "hardware",
      "the service file trusts simulated hardware, which protects nothing; " +
        "for a test, pass allowSimulated: true",
    );
  }
}

/** Fails `check` unless the app trusts `party`, or already accepts simulated hardware. */
export function rely(
  trust: Trust,
  service: Service,
  party: Party,
  could: string,
  check: Check,
): Reliance {
  const simulated = service.simulated && !service.simulated.untrusted.includes(party);
  if (!trust[party] && !simulated) {
    throw new VerificationError(check, `${could}; to accept that, pass ${OPTION[party]}: true`);
  }
  return { party, could };
}
