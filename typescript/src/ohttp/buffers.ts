/** Small helpers for bytes that arrive in pieces. */

export const EMPTY: Uint8Array = new Uint8Array(0);

/** Joins any number of pieces. A lone piece is not copied. */
export function join(pieces: readonly Uint8Array[]): Uint8Array {
  let size = 0;
  for (const piece of pieces) size += piece.length;
  const lone = size ? pieces.find((piece) => piece.length === size) : EMPTY;
  if (lone) return lone;
  const joined = new Uint8Array(size);
  let offset = 0;
  for (const piece of pieces) {
    joined.set(piece, offset);
    offset += piece.length;
  }
  return joined;
}
