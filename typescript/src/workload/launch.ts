/** What a SecretVM image and a compose file leave in an SEV-SNP launch digest. */

import { numberToBytesLE as le } from "@noble/curves/utils.js";
import { sha256, sha384 } from "@noble/hashes/sha2.js";

import { concat, fromHex, toHex, utf8 } from "../formats/bytes.ts";
import type { SnpImage } from "../generated/records.ts";
import * as rules from "../generated/workload.ts";

/** The launch digest with one vCPU, then with two, and so on. */
export function launchDigests(image: SnpImage, composeSha256: string): string[] {
  let state: Uint8Array = fromHex(image.ovmf_hash);
  function addPage(type: number, gpa: number, contents: Uint8Array = new Uint8Array(48)): string {
    state = sha384(concat(state, contents, le(0x70, 2), le(type, 6), le(gpa, 8)));
    return toHex(state);
  }
  for (const { section_type: type, gpa, size } of image.ovmf_sections) {
    if (type === 2) addPage(rules.SECRETS, gpa);
    else if (type === 3) addPage(rules.CPUID, gpa);
    else if (type === 16) addPage(rules.NORMAL, gpa, hashesPage(image, composeSha256));
    else for (let at = gpa; at < gpa + size; at += rules.PAGE) addPage(rules.ZERO, at);
  }
  const [first, other] = [vmsa(rules.RESET_VECTOR), vmsa(image.sev_es_reset_eip)];
  return Array.from({ length: rules.MAX_VCPUS }, (_, vcpu) =>
    addPage(rules.VMSA, rules.VMSA_GPA, vcpu ? other : first),
  );
}

/** The digest of the page with OVMF's table of kernel hashes. */
function hashesPage(image: SnpImage, composeSha256: string): Uint8Array {
  const words = [
    "console=ttyS0 loglevel=7",
    image.cmdline_extra,
    `docker_compose_hash=${composeSha256} rootfs_hash=${image.rootfs_hash}\0`,
  ];
  const entry = (guid: string, hash: Uint8Array) => concat(fromHex(guid), le(50, 2), hash);
  const filled = concat(
    new Uint8Array(image.sev_hashes_table_gpa % rules.PAGE),
    fromHex(rules.TABLE),
    le(168, 2),
    entry(rules.CMDLINE, sha256(utf8(words.filter(Boolean).join(" ")))),
    entry(rules.INITRD, fromHex(image.initrd_hash)),
    entry(rules.KERNEL, fromHex(image.kernel_hash)),
  );
  return sha384(concat(filled, new Uint8Array(Math.max(rules.PAGE - filled.length, 0))));
}

/** The digest of a vCPU's registers at reset. Only CS's base and RIP depend on where it starts. */
function vmsa(eip: number): Uint8Array {
  const page = new Uint8Array(rules.PAGE);
  for (const [at, bytes] of rules.RESET_STATE) page.set(fromHex(bytes), at);
  page.set(le(eip - (eip % 0x10000), 8), 0x18);
  page.set(le(eip % 0x10000, 8), 0x178);
  return sha384(page);
}
