/** Private inference that a device can verify. This entry is for browsers, workers and phones. */

import { ConfigError } from "./errors.ts";
import { createWith, type SealedFetch } from "./fetch/create.ts";
import { webTransport } from "./io/web-transport.ts";
import type { Options } from "./options.ts";
import { indexedDbStore } from "./state/indexeddb-store.ts";
import type { Store } from "./state/store.ts";

export * from "./errors.ts";
export type { SealedFetch } from "./fetch/create.ts";
export { failure, type Receipt, receipt } from "./fetch/receipt.ts";
export type { Options } from "./options.ts";
export type { CheckResult, NodeReport, Report } from "./session/report.ts";
export type { Store } from "./state/store.ts";

/** Returns a `fetch` that seals each request to a verified node of the service. */
export function createFetch(serviceFile: string, options: Options = {}): SealedFetch {
  return createWith({ store, transport: webTransport }, serviceFile, options);
}

function store(): Store {
  if (typeof indexedDB === "object") return indexedDbStore();
  throw new ConfigError(
    "there is no IndexedDB here, so pass the option `store`. Without lasting state, a forked log " +
      "or a relay that steers would go unnoticed",
  );
}
