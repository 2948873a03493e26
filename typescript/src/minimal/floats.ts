/** Unpacks an answer's vectors, for an app that asked for floats where the client sent base64. */

import { base64 } from "@scure/base";

import { FormatError } from "../errors.ts";
import { text, utf8, view } from "../formats/bytes.ts";
import { float, member, type Members, parse, write } from "./json.ts";

/** Returns the answer with each base64 `embedding` as numbers. */
export function asFloats(answer: Uint8Array): Uint8Array {
  try {
    const members = parse(text(answer, "the answer"));
    for (const item of member(members, "data") as Members[]) {
      const vector = item.get("embedding");
      if (vector === undefined) throw new RangeError("an item has no vector");
      if (typeof vector !== "string") continue;
      const packed = view(base64.decode(vector));
      const floats = Array.from({ length: Math.ceil(packed.byteLength / 4) }, (_, at) => {
        const real = packed.getFloat32(4 * at, true);
        return Number.isFinite(real) ? float(real) : null;
      });
      item.set("embedding", floats).delete("encoding_format"); // llama.cpp marks base64 so.
    }
    return utf8(write(members));
  } catch {
    throw new FormatError("the model server's answer holds no list of embeddings");
  }
}
