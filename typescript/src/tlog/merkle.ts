/** RFC 6962 Merkle trees over SHA-256. Sizes can pass 2^32, so nothing here shifts bits. */

import { sha256 } from "@noble/hashes/sha2.js";

import { FormatError } from "../errors.ts";
import { concat } from "../formats/bytes.ts";

export const HASH_SIZE = 32;

export function leafHash(entry: Uint8Array): Uint8Array {
  return sha256(concat(Uint8Array.of(0), entry));
}

export function nodeHash(left: Uint8Array, right: Uint8Array): Uint8Array {
  return sha256(concat(Uint8Array.of(1), left, right));
}

/** The root above one or more hashes that stand side by side. */
export function rootOf(hashes: Uint8Array): Uint8Array {
  if (hashes.length <= HASH_SIZE) return hashes;
  const middle = split(hashes.length / HASH_SIZE) * HASH_SIZE;
  return nodeHash(rootOf(hashes.subarray(0, middle)), rootOf(hashes.subarray(middle)));
}

/** Where a range of two or more leaves divides: the largest power of two below their count. */
export function split(count: number): number {
  let left = 1;
  while (left * 2 < count) left *= 2;
  return left;
}

/** Returns the root that a path leads to. The caller compares it with one that it trusts. */
export function rootFromInclusion(
  leaf: Uint8Array,
  index: number,
  size: number,
  path: readonly Uint8Array[],
): Uint8Array {
  if (index >= size) throw new FormatError("the proof's index is outside the tree");
  if (size === 1) {
    if (path.length) throw new FormatError("the proof is too long for its tree");
    return leaf;
  }
  const [sibling, rest, left] = [path.at(-1), path.slice(0, -1), split(size)];
  if (!sibling) throw new FormatError("the proof is too short for its tree");
  return index < left
    ? nodeHash(rootFromInclusion(leaf, index, left, rest), sized(sibling))
    : nodeHash(sized(sibling), rootFromInclusion(leaf, index - left, size - left, rest));
}

export function sized(hash: Uint8Array): Uint8Array {
  if (hash.length !== HASH_SIZE) throw new FormatError(`a hash is not ${HASH_SIZE} bytes long`);
  return hash;
}
