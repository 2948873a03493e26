/** Verifies AMD SEV-SNP reports from Milan, Genoa and Turin (AMD publications 56860 and 57230). */

import { DER } from "@noble/curves/abstract/der.js";
import { bytesToNumberLE } from "@noble/curves/utils.js";

import { FormatError } from "../errors.ts";
import { concat, equal, grouped, parsing, toHex } from "../formats/bytes.ts";
import type { Policy, SimulatedRoots, SnpQuote, SnpTcb } from "../generated/records.ts";
import * as amd from "../generated/snp.ts";
import { requireCurrent } from "../verify/dates.ts";
import type { Machine } from "../verify/machine.ts";
import { type Certificate, claimedKey, loadCertificate, openCertificate, openCrl } from "./pki.ts";
import { requireAllCurrent, type SignedBy, signedPart } from "./pki.ts";
import { p384Compact, pssSha384 } from "./signatures.ts";

type Product = (typeof amd.PRODUCTS)[number];
type Level = keyof typeof amd.TCB_OIDS;
type Tcb = ReadonlyMap<Level, number>;

const ARK = "AMD's root key (ARK)";
const CRL = "AMD's revocation list";
const signedBy: SignedBy = ({ tbs, signature }, key) => pssSha384(key, tbs, signature);

export function verify(
  quote: SnpQuote,
  policy: Policy,
  roots: SimulatedRoots | null,
  now: number,
): Machine {
  const report = new Report(quote.raw);

  // 1. AMD vouches for the VCEK.
  const { ark, product } = openRoot(quote.ark, roots);
  const ask = openCertificate(quote.ask, "AMD's signing key (ASK)", ark, signedBy);
  const vcek = openCertificate(quote.vcek, "the VCEK", ask, signedBy);
  const chainExpires = requireAllCurrent([vcek, ask, ark], now);

  // 2. The VCEK signed the report, and is the one for its chip and patch level.
  if (!report.signedBy(vcek))
    throw new FormatError("the SEV-SNP report is not signed by this VCEK");
  const { chipId, tcb } = readVcek(vcek, product);
  if (report.version > 2 && report.product !== product) {
    throw new FormatError(
      `the report is of another processor than the VCEK, which is a ${product}'s`,
    );
  }
  // A host may mask the id in the report. The VCEK names the chip all the same.
  const claimed = report.bytes("chip_id");
  if (claimed.some(Boolean) && !equal(claimed.subarray(0, product === "Turin" ? 8 : 64), chipId)) {
    throw new FormatError("the VCEK is for another chip than the report");
  }
  if ([...report.tcb("reported_tcb", product)].some(([name, level]) => tcb.get(name) !== level)) {
    throw new FormatError("the VCEK is for another patch level than the report");
  }

  // 3. The host cannot look inside the guest.
  if (report.number("guest_policy") & BigInt(amd.DEBUG)) {
    throw new FormatError("the SEV-SNP guest allows debug mode, so its host can read its memory");
  }
  if (report.number("guest_policy") & BigInt(amd.MIGRATION)) {
    throw new FormatError(
      "the SEV-SNP guest allows a migration agent, which can export its memory",
    );
  }
  if (report.number("vmpl") > 3) {
    throw new FormatError("the SEV-SNP report was requested by the host, not by the guest");
  }

  // 4. The firmware is recent enough, and was so at launch: a later patch undoes no break-in.
  const floor = policy.snp_floor.get(product);
  if (!floor) {
    throw new FormatError(`the policy states no lowest patch level (snp_floor) for ${product}`);
  }
  requireFloor(tcb, floor, "patch level");
  requireFloor(report.tcb("launch_tcb", product), floor, "patch level at launch");
  const mitigations = report.mitigations;
  if (BigInt(floor.mitigations) & ~(mitigations ?? 0n)) {
    throw new FormatError(
      "the SEV-SNP report does not show the floor's mitigations, both at launch and now; " +
        "the host needs newer firmware",
    );
  }

  // 5. AMD has not revoked the ASK. Its list cannot revoke a VCEK, as all have serial number 0.
  if (!quote.crl) throw new FormatError(`${CRL} is missing`);
  const crl = openCrl(quote.crl, CRL, ark, signedBy);
  if (crl.revoked.includes(ask.serial)) {
    throw new FormatError("AMD has revoked the signing key (ASK) above this VCEK");
  }
  requireCurrent(CRL, crl.validity, "hardware", now);

  const levels = [...tcb].map((level) => level.join(" "));
  if (mitigations !== undefined) levels.push(`mitigations 0x${mitigations.toString(16)}`);
  const signer = roots ? "a simulated root" : "AMD's root";
  return {
    reportData: report.bytes("report_data"),
    hardwareId: toHex(chipId),
    measurements: {
      platform: "snp",
      launchDigest: toHex(report.bytes("launch_digest")),
      reportId: toHex(report.bytes("report_id")),
    },
    expires: Math.min(chainExpires, crl.validity[1]),
    summary:
      `AMD SEV-SNP report of a ${product} under ${signer}, nothing revoked, debug off, ` +
      `patch level (${levels.join(", ")}) meets the floor`,
  };
}

/** What a report claims. Nothing here is verified. */
class Report {
  readonly version: number;
  readonly #raw: Uint8Array;

  constructor(raw: Uint8Array) {
    if (raw.length !== amd.SIZE) {
      throw new FormatError(`the SEV-SNP report is not ${grouped(amd.SIZE)} bytes long`);
    }
    this.#raw = raw;
    this.version = Number(this.number("version"));
    if (!amd.VERSIONS.some((known) => known === this.version)) {
      throw new FormatError(`the SEV-SNP report has the unknown version ${this.version}`);
    }
    if (this.number("signature_algorithm") !== 1n) {
      throw new FormatError("the SEV-SNP report is not signed with ECDSA P-384");
    }
    if ((this.number("key_info") >> 2n) & 7n) {
      throw new FormatError(
        "the SEV-SNP report is not signed by the chip's own key (VCEK); " +
          "a cloud provider's key (VLEK) does not say which chip signed",
      );
    }
  }

  bytes(field: keyof typeof amd.FIELDS): Uint8Array {
    const [at, size] = amd.FIELDS[field];
    return Uint8Array.from(this.#raw.subarray(at, at + size));
  }

  number(field: keyof typeof amd.FIELDS): bigint {
    return bytesToNumberLE(this.bytes(field));
  }

  tcb(field: "reported_tcb" | "launch_tcb", product: Product): Tcb {
    const places = Object.entries(amd.TCB_LAYOUT[product]) as [Level, number][];
    return new Map(places.map(([name, at]) => [name, this.bytes(field)[at]!]));
  }

  get product(): string | undefined {
    const processor = `${this.number("cpu_family")}/${this.number("cpu_model") >> 4n}`;
    return (amd.PROCESSORS as Record<string, string>)[processor];
  }

  /** Those that were in place both at launch and now. A report before version 5 states none. */
  get mitigations(): bigint | undefined {
    if (this.version < 5) return undefined;
    return this.number("launch_mitigations") & this.number("current_mitigations");
  }

  signedBy(vcek: Certificate): boolean {
    const halves = [this.bytes("signature_r").reverse(), this.bytes("signature_s").reverse()];
    const signature = concat(...halves.map((half) => half.subarray(-48)));
    const fits = halves.every((half) => !half.subarray(0, -48).some(Boolean));
    return fits && p384Compact(vcek.key, this.#raw.subarray(0, amd.SIGNED), signature);
  }
}

/** Only the ARK's key is pinned, so it must have signed the rest of its certificate. */
function openRoot(der: Uint8Array, roots: SimulatedRoots | null) {
  const trusted = roots ? "the simulated root" : "one of AMD's roots";
  const untrusted = () => new FormatError(`the SEV-SNP certificates do not end at ${trusted}`);
  const { key, sha256 } = claimedKey(der, ARK);
  const pinned = (amd.ARKS as Record<string, Product>)[sha256];
  if (roots ? sha256 !== roots.amd : !pinned) throw untrusted();
  if (!signedBy(signedPart(der, ARK), key)) throw new FormatError(`${ARK} is not signed by ${ARK}`);
  const ark = loadCertificate(der, ARK);
  const product = roots ? amd.PRODUCTS.find((each) => ark.names.includes(`ARK-${each}`)) : pinned;
  if (!product) throw untrusted();
  return { ark, product };
}

/** Returns the chip id and the patch level that a VCEK stands for. */
function readVcek({ extensions }: Certificate, product: Product): { chipId: Uint8Array; tcb: Tcb } {
  function extension(oid: string): Uint8Array {
    const value = extensions.get(oid);
    if (!value) throw new FormatError("the VCEK does not name a chip and a patch level");
    return value;
  }
  const level = (name: Level) =>
    parsing("the VCEK", () => DER._int.decode(DER._tlv.decode(2, extension(amd.TCB_OIDS[name])).v));
  const names = Object.keys(amd.TCB_LAYOUT[product]) as Level[];
  const tcb = new Map(names.map((name) => [name, Number(level(name))]));
  return { chipId: extension(amd.CHIP_ID_OID), tcb };
}

function requireFloor(tcb: Tcb, floor: SnpTcb, what: string): void {
  for (const name of Object.keys(amd.TCB_OIDS) as Level[]) {
    const [level, lowest] = [tcb.get(name) ?? 0, floor[name]];
    if (level < lowest) {
      throw new FormatError(`the SEV-SNP ${what} is below the floor: ${name} ${level} < ${lowest}`);
    }
  }
}
