/**
 * Evidence on the wire: MessagePack, compressed, with what all nodes share set apart.
 * Digests only find the bytes: the checks judge those as ever.
 */

import { FormatError, TooLarge } from "../errors.ts";
import { MAX_EVIDENCE } from "../generated/protocol.ts";
import { type Evidence, type GpuToken, Parcel, type Quote } from "../generated/records.ts";
import { digest, grouped, text, utf8 } from "./bytes.ts";
import { inflate } from "./inflate.ts";
import { decodeMsgpack } from "./msgpack.ts";
import { convert, Mismatch } from "./schema.ts";

export type Parts = ReadonlyMap<string, Uint8Array>; // By digest.

export class MissingPart extends FormatError {
  override name = "MissingPart";
}

/**
 * Returns the evidence, made whole from its own parts or those `held`, and the parts used.
 * A quote whose collateral is missing gets that of `spare`, since no quote binds its collateral.
 */
export function unpack(data: Uint8Array, held?: Parts, spare?: Quote): [Evidence, Parts] {
  const { parts, evidence } = open(data);
  const own = new Map(parts.map((part) => [digest(part), part]));
  const used = new Map<string, Uint8Array>();
  let size = 0;

  function part(named: Uint8Array): Uint8Array {
    const name = text(named, "the evidence");
    const found = own.get(name) ?? held?.get(name);
    if (!found) throw new MissingPart("the evidence names a part that it does not hold");
    size += found.length; // One part can be named many times.
    if (size > MAX_EVIDENCE) {
      throw new TooLarge(`the evidence names over ${grouped(MAX_EVIDENCE)} bytes of parts`);
    }
    used.set(name, found);
    return found;
  }

  function quote(named: Quote): Quote {
    try {
      return named.platform === "tdx"
        ? { ...named, collateral: text(part(utf8(named.collateral)), "the evidence") }
        : {
            ...named,
            ask: part(named.ask),
            ark: part(named.ark),
            crl: named.crl && part(named.crl),
          };
    } catch (error) {
      if (!(error instanceof MissingPart) || spare?.platform !== named.platform) throw error;
      return { ...spare, raw: named.raw, ...(named.platform === "snp" && { vcek: named.vcek }) };
    }
  }

  // NVIDIA has many signing keys at once, so only their issuers are shared.
  const token = (named: GpuToken): GpuToken => ({
    ...named,
    chains: mapped(named.chains, (chain) => chain.map((each, at) => (at ? part(each) : each))),
  });
  const { log, gpu } = evidence;
  const whole = {
    ...evidence,
    quote: quote(evidence.quote),
    log: {
      ...log,
      manifest: part(log.manifest),
      tiles: mapped(log.tiles, part),
      roster: log.roster && part(log.roster),
    },
    gpu: gpu && { boot_quote: quote(gpu.boot_quote), token: token(gpu.token) },
    backends: mapped(evidence.backends, (each) => ({
      ...each,
      boot_quote: quote(each.boot_quote),
      token: each.token && token(each.token),
    })),
  };
  return [whole, used];
}

function open(data: Uint8Array): Parcel {
  try {
    return convert(decodeMsgpack(inflate(data, MAX_EVIDENCE, "the evidence")), Parcel, "msgpack");
  } catch (error) {
    // The words of a mismatch could be the relay's.
    throw error instanceof Mismatch
      ? new FormatError("the evidence is not in a known format")
      : error;
  }
}

function mapped<T>(map: ReadonlyMap<string, T>, change: (item: T) => T): Map<string, T> {
  return new Map([...map].map(([key, item]) => [key, change(item)]));
}
