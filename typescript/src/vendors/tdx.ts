/** Verifies Intel TDX quotes, versions 4 and 5. dcap-qvl checks signatures; the policy is ours. */

import * as dcap from "@phala/dcap-qvl";
import { Buffer } from "buffer";

import { FormatError } from "../errors.ts";
import { excerpt, fromHex, limit, parsing, reason, toHex, utf8 } from "../formats/bytes.ts";
import { fromJson } from "../formats/schema.ts";
import { MAX_CERTIFICATE } from "../generated/pki.ts";
import {
  Collateral,
  type Policy,
  type SimulatedRoots,
  type TdxQuote,
} from "../generated/records.ts";
import { MAX_COLLATERAL, MAX_QUOTE } from "../generated/tdx.ts";
import { requireCurrent } from "../verify/dates.ts";
import type { Machine } from "../verify/machine.ts";
import { type Certificate, loadCertificate, openCertificate, openCrl } from "./pki.ts";
import type { SignedBy } from "./pki.ts";
import { p256Der } from "./signatures.ts";

const QE_VENDOR = "939a7233f79c4ca9940a0db3957f0607"; // Intel.
const QE_AUTH_DATA_SIZE = 32;
const MAX_CHAIN = 4;
const WHAT = "Intel's collateral";
const signedBy: SignedBy = ({ tbs, signature }, key) => p256Der(key, tbs, signature);

// The library exports these without types.
const { utils, oids } = dcap as unknown as {
  utils: {
    derToPem(der: Buffer, label: string): string;
    encodeAsDer(signature: Uint8Array): Uint8Array;
    extractCerts(pem: Uint8Array): Uint8Array[];
    getIntelExtension(der: Uint8Array): Uint8Array;
    findExtension(path: string[], extension: Uint8Array): Uint8Array;
  };
  oids: { PPID: string };
};

type Span = readonly [what: string, validity: readonly [number, number]];

export function verify(
  quote: TdxQuote,
  policy: Policy,
  roots: SimulatedRoots | null,
  now: number,
): Machine {
  const { body, ownChain } = parse(quote.raw);
  const json = utf8(quote.collateral);
  limit(json, MAX_COLLATERAL, WHAT);
  const collateral = fromJson(json, Collateral, WHAT);
  // Collateral may carry a PCK chain of its own, so the quote's is not always the one checked.
  const carried = collateral.pck_certificate_chain;
  const pck = chain(typeof carried === "string" ? utf8(carried) : ownChain);

  // dcap-qvl returns no expiry, and its errors name no date. It also parses before it verifies.
  const signer = roots ? "a simulated root" : "Intel's root";
  const root = loadCertificate(roots?.intel ?? dcap.constants.TRUSTED_ROOT_CA_DER, signer);
  const spans = parsing(WHAT, () => spansOf(collateral, pck, root));
  for (const [what, [start, end]] of spans) requireCurrent(what, [start, end], "hardware", now);

  // This refuses debug mode, anything revoked, and collateral whose signer does not stand directly
  // under the root, as a chip's key does not. It leaves the status for us to judge.
  let verified;
  try {
    const verifier = new dcap.QuoteVerifier(roots ? Buffer.from(roots.intel) : undefined);
    // As the Rust library does, take the PCK's own issuer as the signer of its revocation list.
    const issuers = pck.slice(1).map((der) => utils.derToPem(Buffer.from(der), "CERTIFICATE"));
    const whole = { ...collateral, pck_crl_issuer_chain: issuers.join("\n") };
    verified = verifier.verify(quote.raw, whole, now);
  } catch (error) {
    throw new FormatError(`the TDX quote does not verify: ${reason(error)}`);
  }

  const advisories = excerpt(verified.advisory_ids.join(", "));
  const status = verified.status + (advisories && ` (${advisories})`);
  if (!policy.tdx_statuses.some((accepted) => accepted === verified.status)) {
    const accepted = policy.tdx_statuses.join(" or ") || "none";
    throw new FormatError(`the TDX platform's status is ${status}; the policy accepts ${accepted}`);
  }
  // The library's own `ppid` is empty whenever it misreads another field.
  const ppid = parsing("the PCK certificate", () =>
    utils.findExtension([oids.PPID], utils.getIntelExtension(pck[0]!)),
  );
  return {
    reportData: Uint8Array.from(body.reportData),
    hardwareId: toHex(ppid),
    measurements: {
      platform: "tdx",
      mrtd: toHex(body.mrTd),
      rtmr0: toHex(body.rtMr0),
      rtmr1: toHex(body.rtMr1),
      rtmr2: toHex(body.rtMr2),
      rtmr3: toHex(body.rtMr3),
    },
    expires: Math.min(...spans.map(([, [, end]]) => end)),
    summary: `Intel TDX quote under ${signer}, nothing revoked, debug off, status ${status}`,
  };
}

/** Reads a quote, and refuses what the Rust dcap-qvl refuses and this one lets through. */
function parse(raw: Uint8Array) {
  limit(raw, MAX_QUOTE, "the TDX quote");
  return parsing("the TDX quote", () => {
    const quote = dcap.Quote.parse(raw);
    const body = quote.report.asTd10();
    if (!body) throw new FormatError("the quote is of an SGX enclave, not of a TDX VM");
    if (toHex(quote.header.qeVendorId) !== QE_VENDOR) {
      throw new FormatError("the TDX quote is of an unknown QE vendor");
    }
    if (quote.authData.intoV3().qeAuthData.length !== QE_AUTH_DATA_SIZE) {
      throw new FormatError("the TDX quote's QE authentication data has the wrong length");
    }
    return { body, ownChain: quote.rawCertChain() };
  });
}

/** The library's time on a chain grows with the square of its length, so that is bounded first. */
function chain(pem: Uint8Array): Uint8Array[] {
  limit(pem, MAX_CERTIFICATE, "a chain of Intel's");
  if (Buffer.from(pem).toString().split("-----BEGIN").length - 1 > MAX_CHAIN) {
    throw new FormatError(`a chain of Intel's has over ${MAX_CHAIN} certificates`);
  }
  const certificates = utils.extractCerts(pem);
  // In place of an empty chain, the library would read the quote's.
  if (!certificates.length) throw new FormatError("a chain of Intel's has no certificate");
  return certificates;
}

/** Returns each part's dates. Each must be signed under `root`, and is not read before that holds. */
function spansOf(collateral: Collateral, pck: Uint8Array[], root: Certificate): Span[] {
  function dated(what: string, field: "tcb_info" | "qe_identity", signer: Certificate): Span {
    const json = collateral[field];
    const signature = utils.encodeAsDer(fromHex(collateral[`${field}_signature`]));
    if (!p256Der(signer.key, utf8(json), signature)) {
      throw new FormatError(`${what} is not signed by ${signer.role}`);
    }
    const { issueDate, nextUpdate } = JSON.parse(json) as { issueDate: string; nextUpdate: string };
    return [what, [Date.parse(issueDate) / 1000, Date.parse(nextUpdate) / 1000]];
  }
  function opened(ders: Uint8Array[]): Certificate[] {
    let issuer = root;
    const open = (der: Uint8Array) => openCertificate(der, "Intel's certificate", issuer, signedBy);
    return [...ders].reverse().map((der) => (issuer = open(der)));
  }
  function listed(hex: string, issuer: Certificate): Span {
    const what = "Intel's revocation list";
    return [what, openCrl(fromHex(hex), what, issuer, signedBy).validity];
  }
  const chip = opened(pck);
  const tcb = opened(chain(utf8(collateral.tcb_info_issuer_chain)));
  const qe = opened(chain(utf8(collateral.qe_identity_issuer_chain)));
  const certificates = [...chip, ...tcb, ...qe];
  return [
    dated("Intel's TCB info", "tcb_info", tcb.at(-1)!),
    dated("Intel's QE identity", "qe_identity", qe.at(-1)!),
    listed(collateral.pck_crl, chip.at(-2) ?? root),
    listed(collateral.root_ca_crl, root),
    ...certificates.map(({ role, validity }): Span => [role, validity]),
  ];
}
