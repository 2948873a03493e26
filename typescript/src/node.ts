/** The entry for Node, which keeps state in files and makes its own connections. */

import { createWith, type SealedFetch } from "./fetch/create.ts";
import { nodeTransport } from "./io/node-transport.ts";
import type { Options } from "./options.ts";
import { defaultDirectory, fileStore } from "./state/file-store.ts";

export * from "./index.ts";
export { fileStore } from "./state/file-store.ts";

/** Returns a `fetch` that seals each request to a verified node of the service. */
export function createFetch(serviceFile: string, options: Options = {}): SealedFetch {
  const store = () => fileStore(defaultDirectory());
  const defaults = { apiKey: process.env.UNDERSEAL_API_KEY, store, transport: nodeTransport };
  return createWith(defaults, serviceFile, options);
}
