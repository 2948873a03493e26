/**
 * zlib (RFC 1950) for what is public: evidence and rosters. Never for a prompt.
 *
 * pako is a port of zlib itself, whose tables are small. Lighter libraries build up to 128 KiB of
 * them for each block, so a stream of empty blocks from a host would hold this thread for a minute.
 */

import { Z_BUF_ERROR, Z_FINISH, Z_STREAM_END, zlibInflate, zlibInflateInit, ZStream } from "pako";

import { FormatError, TooLarge } from "../errors.ts";
import { grouped } from "./bytes.ts";

/** Opens exactly one whole stream, and stops as soon as it passes `limit` bytes. */
export function inflate(data: Uint8Array, limit: number, what: string): Uint8Array {
  const [stream, output] = [new ZStream(), new Uint8Array(limit + 1)];
  zlibInflateInit(stream);
  Object.assign(stream, { input: data, avail_in: data.length, output, avail_out: output.length });
  const status = zlibInflate(stream, Z_FINISH);
  if (!stream.avail_out) throw new TooLarge(`${what} inflates to over ${grouped(limit)} bytes`);
  if (status !== Z_STREAM_END && status !== Z_BUF_ERROR) {
    throw new FormatError(`${what} is not a zlib stream`);
  }
  if (status !== Z_STREAM_END || stream.avail_in) {
    throw new FormatError(`${what} is cut short, or goes on after its end`);
  }
  return output.slice(0, stream.next_out);
}
