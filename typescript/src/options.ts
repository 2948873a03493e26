/** What an app may choose. Nothing here skips a check. */

import { ConfigError } from "./errors.ts";
import { excerpt } from "./formats/bytes.ts";
import type { Fetch } from "./io/web-transport.ts";
import type { Store } from "./state/store.ts";

export interface Options {
  /** For the token issuer alone. On Node, the default is UNDERSEAL_API_KEY. */
  apiKey?: string | undefined;
  /** Hold streams back whole, so that the relay sees no pace at all. */
  hold?: boolean | undefined;
  /** Let one node keep each conversation's cache, and so link its turns. */
  cache?: boolean | undefined;
  /** Accept a service whose operator could read prompts, such as a SecretVM. */
  trustOperator?: boolean | undefined;
  /** Accept a log that its publisher could fork unseen. */
  trustPublisher?: boolean | undefined;
  /** Keep no wallet, and fetch one token just before each prompt. */
  trustIssuer?: boolean | undefined;
  /** The keys of witnesses that the app knows to be independent. */
  witnesses?: readonly string[] | undefined;
  /** Accept simulated hardware behind a relay that is not on loopback. */
  allowSimulated?: boolean | undefined;
  /** Accept a model server that shares its prompt cache between users. */
  allowSharedCache?: boolean | undefined;
  /** The milliseconds to wait for an answer to begin, and then for more of it. Default: 600,000. */
  timeout?: number | undefined;
  /** Where state is kept. The default is files on Node, and IndexedDB elsewhere. */
  store?: Store | undefined;
  /** Carries the hops to the relay and the issuer. It must stream, and obey its options. */
  fetch?: Fetch | undefined;
}

type Rule = [wanted: string, fits: (value: never) => boolean];

// The text "false", from a setting, would count as true.
const FLAG: Rule = ["true or false", (value) => typeof value === "boolean"];
const RULES: Record<keyof Options, Rule> = {
  apiKey: ["a string", (value) => typeof value === "string"],
  hold: FLAG,
  cache: FLAG,
  trustOperator: FLAG,
  trustPublisher: FLAG,
  trustIssuer: FLAG,
  witnesses: ["a list of keys", Array.isArray],
  allowSimulated: FLAG,
  allowSharedCache: FLAG,
  timeout: ["a number of milliseconds above 0", (value) => typeof value === "number" && value > 0],
  store: [
    "an object with `get` and `swap`",
    (value: Partial<Store> | null) =>
      [value?.get, value?.swap].every((f) => typeof f === "function"),
  ],
  fetch: ["a function", (value) => typeof value === "function"],
};

export function checkOptions(options: Options): void {
  for (const [name, value] of Object.entries(options)) {
    if (!Object.hasOwn(RULES, name)) {
      const known = Object.keys(RULES).join(", ");
      throw new ConfigError(`there is no option ${excerpt(name)}; there are ${known}`);
    }
    const [wanted, fits] = RULES[name as keyof Options];
    if (value !== undefined && !fits(value as never))
      throw new ConfigError(`${name} must be ${wanted}`);
  }
}
