/** The service file: all that a client trusts beyond the hardware vendors' roots. */

import { parse } from "smol-toml";

import { ConfigError } from "../errors.ts";
import { excerpt, reason } from "../formats/bytes.ts";
import { convert, Mismatch } from "../formats/schema.ts";
import { requireHttps } from "../formats/urls.ts";
import { Service } from "../generated/records.ts";
import { policyOf } from "./witnesses.ts";

export function parseService(text: string): Service {
  if (typeof text !== "string") throw new ConfigError("pass the service file's text, as a string");
  const service = read(text.replace(/^\ufeff/, "").replaceAll("\r\n", "\n"));
  for (const relay of relaysOf(service)) requireHttps(relay, "the service file's relay");
  if (service.issuer !== null) requireHttps(service.issuer, "the service file's issuer");
  policyOf(service.log);
  return service;
}

export function relaysOf({ relay }: Service): readonly string[] {
  return typeof relay === "string" ? [relay] : relay;
}

function read(text: string): Service {
  try {
    return convert(parse(text, { integersAsBigInt: true }), Service, "toml");
  } catch (error) {
    const place = error instanceof Mismatch ? excerpt(error.place) : "not valid TOML";
    throw new ConfigError(`the service file: ${place && `${place}: `}${reason(error)}`);
  }
}
