/**
 * The ASN.1 library, with its results remembered by their bytes. The bundle gives this to dcap-qvl
 * too, which would read each certificate and list up to ten times for one quote.
 */

import { AsnParser as Parser, AsnSerializer as Serializer } from "@peculiar/asn1-schema";

import { digest } from "../formats/bytes.ts";
import { memo } from "./memo.ts";

const parsed = new Map<unknown, ReturnType<typeof memo>>();
const serialized = new WeakMap<object, ArrayBuffer>();

export const AsnParser = {
  parse<T>(der: ArrayBufferView | ArrayBuffer, kind: new () => T): T {
    const bytes = bytesOf(der);
    if (!parsed.has(kind)) parsed.set(kind, memo());
    return parsed.get(kind)!(digest(bytes), () => Parser.parse(bytes.slice(), kind)) as T;
  },
};

export const AsnSerializer = {
  serialize(value: object): ArrayBuffer {
    if (!serialized.has(value)) serialized.set(value, Serializer.serialize(value));
    return serialized.get(value)!;
  },
};

/** The library wraps some bytes in a view of its own making. */
export function bytesOf(data: ArrayBufferView | ArrayBuffer): Uint8Array {
  return "buffer" in data
    ? new Uint8Array(data.buffer, data.byteOffset, data.byteLength)
    : new Uint8Array(data);
}
