/** The tree of one checkpoint, read from tiles (C2SP tlog-tiles) that nobody has signed. */

import { FormatError } from "../errors.ts";
import { equal } from "../formats/bytes.ts";
import { WIDTH } from "../generated/tlog.ts";
import { HASH_SIZE, nodeHash, rootOf, split } from "./merkle.ts";

export type Tiles = ReadonlyMap<string, Uint8Array>; // By path.

export interface Tile {
  readonly level: number;
  readonly number: number;
  readonly width: number;
  readonly path: string;
}

/** Returns the tile, as wide as a tree of `size` fills it. That width can be 0. */
function tileAt(level: number, number: number, size: number): Tile {
  const width = Math.min(Math.floor(size / WIDTH ** level) - number * WIDTH, WIDTH);
  const digits = String(number);
  const padded = digits.padStart(Math.ceil(digits.length / 3) * 3, "0");
  const partial = width < WIDTH ? `.p/${width}` : "";
  const path = `tile/${level}/${padded.replace(/...(?!$)/g, "x$&/")}${partial}`;
  return { level, number, width, path };
}

/** Returns the tiles of a tree of `size` that lie over a leaf, from level 0 up. */
export function above(index: number, size: number): Tile[] {
  const tiles = [];
  for (let level = 0; WIDTH ** level <= size; level++) {
    tiles.push(tileAt(level, Math.floor(index / WIDTH ** (level + 1)), size));
  }
  return tiles.filter((tile) => tile.width > 0);
}

/** A tile that does not lie under the root is a `FormatError`. The tree is never empty. */
export class Tree {
  /** The partial tiles, which alone give the root. Every hash in them goes into it. */
  readonly edge: Tiles;
  readonly #size: number;
  readonly #offered: Tiles;
  readonly #known: Map<string, Uint8Array>;

  constructor(size: number, root: Uint8Array, offered: Tiles) {
    this.#size = size;
    this.#offered = offered;
    this.edge = new Map(above(size, size).map((tile) => [tile.path, this.#unverified(tile)]));
    this.#known = new Map(this.edge);
    if (!equal(this.rootAt(size), root)) {
      throw new FormatError("the log's tiles do not give the checkpoint's root");
    }
  }

  tile(tile: Tile): Uint8Array {
    const known = this.#known.get(tile.path);
    if (known) return known;
    const [data, leaves] = [this.#unverified(tile), WIDTH ** (tile.level + 1)];
    if (!equal(rootOf(data), this.#subtree(tile.number * leaves, leaves))) {
      throw new FormatError(`${tile.path} is not part of the checkpoint's tree`);
    }
    this.#known.set(tile.path, data);
    return data;
  }

  /** Returns the root at an earlier size. It reads the tiles above that leaf. */
  rootAt(size: number): Uint8Array {
    return this.#subtree(0, size);
  }

  #subtree(start: number, count: number): Uint8Array {
    const left = split(count);
    if (count > 1 && left * 2 !== count) {
      return nodeHash(this.#subtree(start, left), this.#subtree(start + left, count - left));
    }
    let [level, first, hashes] = [0, start, count];
    while (hashes >= WIDTH) [level, first, hashes] = [level + 1, first / WIDTH, hashes / WIDTH];
    const data = this.tile(tileAt(level, Math.floor(first / WIDTH), this.#size));
    const from = (first % WIDTH) * HASH_SIZE;
    return rootOf(data.subarray(from, from + hashes * HASH_SIZE));
  }

  #unverified(tile: Tile): Uint8Array {
    const data = this.#offered.get(tile.path);
    if (data?.length !== tile.width * HASH_SIZE) {
      throw new FormatError(`${tile.path} is missing or has the wrong length`);
    }
    return data;
  }
}
