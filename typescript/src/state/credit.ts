/** The credit for draws in the store, so that restarting an app gives the relay no more of them. */

import { type Account, FULL } from "../choice/credit.ts";
import { Credit } from "../generated/records.ts";
import type { Records } from "./store.ts";

/** Returns one model's account. While nothing fails, it is never written. */
export function storedAccount(records: Records, model: string): Account {
  const stored = records.open("credit", model, Credit, "Delete it to start with full credit.");
  return async (change) => {
    const credit = await stored.change((known) => {
      const changed = change(known ?? FULL);
      return changed === FULL ? known : changed;
    });
    return credit ?? FULL;
  };
}
