/** Privacy Pass. This is loaded only for a service that has an issuer. */

import type { Caller } from "../io/deadline.ts";
import { detach } from "../io/tasks.ts";
import type { Transport } from "../io/transport.ts";
import type { Records } from "../state/store.ts";
import { Issuer } from "./issuer.ts";
import { type FreshKeys, Refill } from "./refill.ts";
import { TokenSource } from "./source.ts";
import { Wallet } from "./wallet.ts";

export interface TokenSettings {
  readonly issuer: string;
  readonly apiKey: string;
  /** Nothing for an app that trusts the issuer, and so keeps no wallet. */
  readonly records: Records | undefined;
  readonly transport: Transport;
  readonly background: Caller;
  readonly keys: FreshKeys;
}

export function startTokens(settings: TokenSettings): TokenSource {
  const { apiKey, records, background } = settings;
  const wallet = records && new Wallet(records);
  const issuer = new Issuer(settings.issuer, apiKey, settings.transport, background);
  const source = new TokenSource(issuer, wallet);
  if (wallet && apiKey)
    detach(new Refill(source, wallet, settings.keys).run(background), background);
  return source;
}
