/** Key configurations (RFC 9458, section 3). */

import { FormatError, Truncated } from "../errors.ts";
import { KEY_CONFIG } from "../generated/challenge.ts";
import { AEADS, KDFS, PUBLIC_KEY_SIZES } from "../generated/hpke.ts";
import { fromHex, view } from "./bytes.ts";

/** A configuration that a request can be sealed to: every algorithm in it is supported. */
export interface KeyConfig {
  readonly keyId: number;
  readonly kemId: number;
  readonly publicKey: Uint8Array;
  readonly suites: readonly (readonly [kdf: number, aead: number])[];
}

/** Its private half is public. It lets a client that knows no key yet send a challenge. */
export const CHALLENGE_KEY = decode(fromHex(KEY_CONFIG))!;

/** Returns the usable configurations. One bad entry spoils the list, as section 3.2 demands. */
export function decodeList(data: Uint8Array): KeyConfig[] {
  const configs = [];
  for (let end = 0; end < data.length;) {
    const start = end + 2;
    end = start > data.length ? start : start + view(data).getUint16(end);
    if (end > data.length) throw new Truncated("the key list ends inside an entry");
    const config = decode(data.subarray(start, end));
    if (config) configs.push(config);
  }
  return configs;
}

function decode(entry: Uint8Array): KeyConfig | undefined {
  if (entry.length < 3) throw new FormatError("a key configuration is too short");
  const fields = view(entry);
  const kemId = fields.getUint16(1);
  const size = (PUBLIC_KEY_SIZES as Record<number, number>)[kemId];
  if (size === undefined) return undefined;
  const offered = entry.length - size - 5;
  if (offered <= 0 || offered % 4 || fields.getUint16(3 + size) !== offered) {
    throw new FormatError("a key configuration has the wrong length");
  }
  const suites: [number, number][] = [];
  for (let at = size + 5; at < entry.length; at += 4) {
    const [kdf, aead] = [fields.getUint16(at), fields.getUint16(at + 2)];
    if (KDFS.some((id) => id === kdf) && AEADS.some((id) => id === aead)) suites.push([kdf, aead]);
  }
  if (!suites.length) return undefined;
  return { keyId: fields.getUint8(0), kemId, publicKey: entry.slice(3, 3 + size), suites };
}
