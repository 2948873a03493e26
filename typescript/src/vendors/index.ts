/**
 * The vendors' verifiers. Each platform's is loaded when first needed, and runs in a thread of its
 * own. NVIDIA's comes with each, since it adds little to the libraries that they share.
 *
 * scripts/bundle.js bundles each twice: as a worker's text, which no app's bundler has to
 * understand, and as a module, for where no worker can start. A device downloads one of the two.
 */

import type { GpuToken, Quote, Service } from "../generated/records.ts";
import type { Gpus, Machine } from "../verify/machine.ts";
import { offThread } from "./thread.ts";

const tdx = offThread(
  () => import("./bundled/tdx.worker.js"),
  () => import("./bundled/tdx.js"),
);
const snp = offThread(
  () => import("./bundled/snp.worker.js"),
  () => import("./bundled/snp.js"),
);
let used = snp;

/** Verifies a quote and returns its machine. Simulated roots replace the vendors' own. */
export function verifyQuote(quote: Quote, service: Service, now: number): Promise<Machine> {
  const { hardware, simulated } = service;
  used = quote.platform === "tdx" ? tdx : snp;
  return used("quote", quote, hardware, simulated, now) as Promise<Machine>;
}

export function verifyGpus(
  token: GpuToken,
  nonce: Uint8Array,
  service: Service,
  now: number,
): Promise<Gpus> {
  return used("gpus", token, nonce, service.simulated, now) as Promise<Gpus>;
}
