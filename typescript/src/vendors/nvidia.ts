/** The verdict of NVIDIA's attestation service (NRAS) on one GPU or many, checked offline. */

import { base64urlnopad } from "@scure/base";

import { FormatError } from "../errors.ts";
import { digest, excerpt, fromHex, limit, parsing, toHex, utf8 } from "../formats/bytes.ts";
import { fromJson, type Schema } from "../formats/schema.ts";
import { CLOCK_SKEW, ISSUER, REQUIRED, ROOT_KEY, SUBJECT } from "../generated/nvidia.ts";
import type { GpuToken, SimulatedRoots } from "../generated/records.ts";
import { NrasClaims, NrasHeader, NrasOverall, NrasResponse } from "../generated/records.ts";
import { requireCurrent } from "../verify/dates.ts";
import type { Gpus } from "../verify/machine.ts";
import { loadCertificate, openCertificate, requireAllCurrent } from "./pki.ts";
import { type SignedBy, signedPart } from "./pki.ts";
import { p384Compact, p384Der, pkcs1Sha256, pkcs1Sha384, pkcs1Sha512 } from "./signatures.ts";

const MAX_ANSWER = 1 << 20;
const INTERMEDIATE = "NVIDIA's intermediate certificate";
const WHAT = "NVIDIA's token";
const SCHEMES = new Map([
  ["1.2.840.10045.4.3.3", p384Der],
  ["1.2.840.113549.1.1.11", pkcs1Sha256],
  ["1.2.840.113549.1.1.12", pkcs1Sha384],
  ["1.2.840.113549.1.1.13", pkcs1Sha512],
]);

const signedBy: SignedBy = ({ algorithm, tbs, signature }, key) =>
  SCHEMES.get(algorithm.algorithm)?.(key, tbs, signature) ?? false;

export function verify(
  token: GpuToken,
  nonce: Uint8Array,
  roots: SimulatedRoots | null,
  now: number,
): Gpus {
  limit(token.response, MAX_ANSWER, "the answer of NRAS");
  const response = fromJson(token.response, NrasResponse, "the answer of NRAS");
  const [, jwt] = response.overall;

  // 1. The signing key chains to the root. It is taken from the certificate, never from a JWK.
  const [first, second] = token.chains.get(part(jwt, 0, NrasHeader).kid) ?? [];
  if (!first || !second)
    throw new FormatError("the token comes without the certificates of its key");
  const signer = roots ? "a simulated root" : "NVIDIA's root";
  const root = roots ? loadCertificate(roots.nvidia, signer).key : fromHex(ROOT_KEY);
  if (!signedBy(signedPart(second, INTERMEDIATE), root)) {
    throw new FormatError(`the token's certificates do not end at ${signer}`);
  }
  const intermediate = loadCertificate(second, INTERMEDIATE);
  const leaf = openCertificate(first, "the token's certificate", intermediate, signedBy);
  const expires = requireAllCurrent([leaf, intermediate], now);

  // 2. That key signed the overall token, which is current and answers this nonce.
  requireSignature(jwt, leaf.key);
  const overall = part(jwt, 1, NrasOverall);
  if (overall.iss !== ISSUER || overall.sub !== SUBJECT) {
    throw new FormatError("the token is not a platform verdict of NVIDIA's attestation service");
  }
  requireCurrent(WHAT, [overall.nbf - CLOCK_SKEW, overall.exp], "gpu", now);
  if (overall.eat_nonce.toLowerCase() !== toHex(nonce)) {
    throw new FormatError("NVIDIA's token answers another nonce than this machine's");
  }

  // 3. It holds the hash of each GPU's token, so their own signatures add nothing.
  const gpus = [...response.gpus];
  if (
    !gpus.length ||
    gpus.length !== overall.submods.size ||
    gpus.some(([name, each]) => overall.submods.get(name)?.[1][1] !== digest(utf8(each)))
  ) {
    throw new FormatError("the tokens of the GPUs are not those that NVIDIA's overall token lists");
  }

  // 4. The verdict is positive, for every GPU and overall.
  const version = overall["x-nvidia-ver"];
  if (!Object.hasOwn(REQUIRED, version)) {
    throw new FormatError(`the token has claims of the unknown version ${excerpt(version)}`);
  }
  const required = { ...REQUIRED[version as keyof typeof REQUIRED], eat_nonce: overall.eat_nonce };
  const models = new Map<string, number>();
  for (const [name, each] of gpus) {
    const claims = Object.fromEntries(part(each, 1, NrasClaims));
    requireClaims(claims, required, name);
    const model = typeof claims.hwmodel === "string" ? excerpt(claims.hwmodel) : "GPU";
    models.set(model, (models.get(model) ?? 0) + 1);
  }
  if (!overall["x-nvidia-overall-att-result"]) {
    throw new FormatError("NVIDIA's overall verdict is negative");
  }

  const found = [...models].map(([model, count]) => `${count} x ${model}`).join(", ");
  return {
    summary: `${found} attested under ${signer}, known firmware, secure boot on, debug off`,
    expires: Math.min(expires, overall.exp),
  };
}

/** Verifies a compact JWS (RFC 7515) with ES384. The libraries for that need WebCrypto. */
function requireSignature(jwt: string, key: Uint8Array): void {
  const header = part(jwt, 0, NrasClaims);
  const signed = utf8(jwt.slice(0, jwt.lastIndexOf(".")));
  if (
    jwt.split(".").length !== 3 ||
    header.get("alg") !== "ES384" ||
    header.has("crit") ||
    !p384Compact(key, signed, decoded(jwt, 2))
  ) {
    throw new FormatError("the token's signature does not hold");
  }
}

function requireClaims(claims: Claims, required: Claims, gpu: string): void {
  const negative = (name: string) => {
    const cause = excerpt(`${gpu}: ${name} is ${JSON.stringify(claims[name])}`);
    return new FormatError(`NVIDIA's verdict is negative on ${cause}`);
  };
  if (isObject(claims["x-nvidia-error-details"])) throw negative("x-nvidia-error-details");
  for (const [name, wanted] of Object.entries(required)) {
    const found = claims[name];
    if (isObject(wanted) && isObject(found)) requireClaims(found, wanted, gpu);
    else if (found !== wanted) throw negative(name);
  }
}

type Claims = Record<string, unknown>;

function isObject(value: unknown): value is Claims {
  return typeof value === "object" && value !== null && !Array.isArray(value);
}

/** The header (0) or the claims (1) of a compact JWT, unverified. */
function part<T>(jwt: string, index: number, schema: Schema<T>): T {
  return fromJson(decoded(jwt, index), schema, WHAT);
}

function decoded(jwt: string, index: number): Uint8Array {
  return parsing(WHAT, () => base64urlnopad.decode(jwt.split(".")[index] ?? ""));
}
