/** Checks 8 and 9: the machines that a node passes prompts on to, and every GPU. */

import { VerificationError } from "../errors.ts";
import { digest } from "../formats/bytes.ts";
import type { Backend, GpuToken, Node, Service } from "../generated/records.ts";
import { BACKEND_KIND } from "../generated/workload.ts";
import { verifyGpus, verifyQuote } from "../vendors/index.ts";
import { bootOf } from "../workload/index.ts";
import { checking } from "./checking.ts";
import type { Gpus, Machine } from "./machine.ts";
import type { Appraisal } from "./node.ts";

export async function verifyBackend(
  { evidence, statement }: Appraisal,
  model: string,
  backend: Backend,
  listing: Node,
  service: Service,
  now: number,
): Promise<{ expires: number; gpus?: Gpus }> {
  const stapled = evidence.backends.get(model);
  if (!stapled || digest(stapled.boot_quote.raw) !== statement.backends.get(model)) {
    throw new VerificationError(
      "backend",
      `the evidence for ${model} is not of the machine that serves it`,
    );
  }
  const machine = await checking("backend", () => verifyQuote(stapled.boot_quote, service, now));
  const booted = bootOf(machine, { ...backend, workload: BACKEND_KIND }, stapled.boot);
  if (!booted) {
    throw new VerificationError("backend", `the machine behind ${model} runs other software`);
  }
  if (booted.flaw) throw new VerificationError("backend", booted.flaw);

  // `gpu = false` allows a machine without a GPU. It does not waive one that is there.
  const needsGpu = backend.gpu || machine.reportData.subarray(32).some(Boolean);
  const gpus = needsGpu ? await boundGpus(machine, stapled.token, service, now) : undefined;
  if (!listing.backends.includes(machine.hardwareId)) {
    throw new VerificationError(
      "backend",
      `the publisher does not list the machine behind ${model} ` +
        `(${machine.hardwareId.slice(0, 16)}…) as a backend of ${listing.name}`,
    );
  }
  return { expires: gpus?.expires ?? machine.expires, gpus };
}

export async function verifyOwnGpus(
  { evidence: { gpu }, statement, machine }: Appraisal,
  service: Service,
  now: number,
): Promise<Gpus> {
  if (!gpu || digest(gpu.boot_quote.raw) !== statement.boot_quote) {
    throw new VerificationError("gpu", "the release uses a GPU, but the node vouches for none");
  }
  const boot = await checking("gpu", () => verifyQuote(gpu.boot_quote, service, now));
  if (
    boot.hardwareId !== machine.hardwareId ||
    JSON.stringify(boot.measurements) !== JSON.stringify(machine.measurements)
  ) {
    throw new VerificationError("gpu", "the GPU is bound to another machine");
  }
  return boundGpus(boot, gpu.token, service, now);
}

/** Verifies the GPUs that signed the second half of a boot quote's reportData. */
async function boundGpus(
  boot: Machine,
  token: GpuToken | null,
  service: Service,
  now: number,
): Promise<Gpus> {
  // Anyone's GPU will sign any nonce, so it must be one that the VM drew. A VM without a GPU leaves
  // zeros here, and a quote for the key service has only the VM's 16-byte id.
  if (!boot.reportData.subarray(48).some(Boolean)) {
    throw new VerificationError("gpu", "the quote binds no GPU");
  }
  if (!token) throw new VerificationError("gpu", "there is a GPU, but no token from NVIDIA for it");
  const nonce = boot.reportData.slice(32);
  const gpus = await checking("gpu", () => verifyGpus(token, nonce, service, now));
  return { ...gpus, expires: Math.min(boot.expires, gpus.expires) };
}
