/** dstack on TDX. What a machine says of its boot is the events in RTMR3, as JSON. */

import { excerpt, toHex } from "../formats/bytes.ts";
import { fromJson } from "../formats/schema.ts";
import { DstackEvents } from "../generated/records.ts";
import * as rules from "../generated/workload.ts";
import { booted, type Matcher, replay, type Software } from "./kind.ts";

export const dstack: Matcher = (measured, software, said) => {
  if (measured.platform !== "tdx") return undefined;
  const images = software.images.filter((image) => image.platform === "dstack-tdx");
  const image = images.find((each) => booted(measured, each));
  const events = read(said);
  const named = events.some(
    ({ name, payload }) =>
      name === rules.COMPOSE_EVENT && toHex(payload) === software.compose_sha256,
  );
  if (!image || !named || replay(events) !== measured.rtmr3) return undefined;
  const deviates = deviation(events, software);
  const flaw = deviates ? `the VM did not boot as a release must: ${deviates}` : age(image.version);
  return { image: `${image.version} ${image.shape}`, flaw };
};

function read(said: Uint8Array): DstackEvents {
  try {
    return fromJson(said, DstackEvents, "the events");
  } catch {
    return [];
  }
}

/** Says how a boot differs from that of a VM which draws a new disk key and runs no script. */
function deviation(events: DstackEvents, { compose_sha256, gpu }: Software): string | undefined {
  const found = [...events];
  if (gpu) {
    // Its place differs between versions. Any place before the disk is made is the OS's own.
    const at = found.findIndex((event) => event.name === rules.GPU_EVENT);
    if (at < 0 || at >= rules.EXPECTED_EVENTS.length - 2) {
      return "its release uses GPUs, but dstack attested none as it booted";
    }
    found.splice(at, 1);
  }
  for (const right of rules.EXPECTED_EVENTS) {
    const event = found.shift();
    if (!event) return `its boot lacks the event ${right.name}`;
    if (event.name !== right.name) {
      return `it measured the event ${excerpt(event.name)} in place of ${right.name}`;
    }
    const payload = "compose" in right ? compose_sha256.slice(0, 2 * right.compose) : right.payload;
    if (toHex(event.payload) !== payload) {
      return right.name === rules.KEY_PROVIDER
        ? "its disk key outlives a boot, so other software may have left code on the disk"
        : `its event ${right.name} has another value than a release allows`;
    }
  }
  if (found[0]) return `it measured the event ${excerpt(found[0].name)} after its boot`;
  return undefined;
}

/** Says so unless this is a finished release of dstack, and no older than `OLDEST`. */
function age(version: string): string | undefined {
  const numbers = /^(\d{1,9})\.(\d{1,9})\.(\d{1,9})$/.exec(version)?.slice(1);
  const lead = numbers?.map((each, at) => Number(each) - rules.OLDEST[at]!).find(Boolean) ?? 0;
  if (!numbers || lead < 0) return `dstack ${version} lacks fixes that a node needs`;
  return undefined;
}
