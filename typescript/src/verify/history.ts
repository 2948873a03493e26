/** The `consistency` check: every checkpoint that this device accepts lies on one history. */

import { VerificationError } from "../errors.ts";
import { equal, grouped } from "../formats/bytes.ts";
import type { Fork, Head, LogTrust, Remembered } from "../generated/records.ts";
import { WIDTH } from "../generated/tlog.ts";
import { above, type Tiles, Tree } from "../tlog/tree.ts";
import { asFailureOf } from "./checking.ts";
import { helpedBy } from "./log.ts";
import { everMet } from "./witnesses.ts";

/** Asks the caller to fetch `paths` and observe again. Left unhandled, it is a failed check. */
export class MissingTiles extends VerificationError {
  readonly paths: readonly string[];

  constructor(paths: readonly string[]) {
    super("consistency", "tiles of the log are missing");
    this.paths = paths;
  }
}

/** The log signed two histories. The caller keeps the proof. */
export class Forked extends VerificationError {
  readonly proof: Fork;

  constructor(old: Head, later: Head, tiles: Tiles) {
    super(
      "consistency",
      `the log has forked: it signed checkpoints of sizes ${grouped(old.size)} and ` +
        `${grouped(later.size)} that lie on different histories`,
    );
    this.proof = { version: 1, checkpoints: [old.checkpoint, later.checkpoint], tiles };
  }
}

/**
 * Joins `head` to the history. Returns what to store, which is `known` itself if nothing changed,
 * and the newest head, with the expiry of `head` and less any release that was ever revoked.
 */
export function observe(
  known: Remembered | undefined,
  head: Head,
  tiles: Tiles,
  trust: LogTrust,
): { remembered: Remembered; newest: Head } {
  const remembered = keepRoster(advance(known, head, tiles), head);
  const stored = remembered.head;
  if (head.size === stored.size) {
    // Not the stored manifest: an older client may have skipped some of its releases.
    return { remembered, newest: without(helpedBy(head, stored), remembered.revoked) };
  }
  // Apps can share a store, and the one that stored the head may trust the publisher alone.
  if (!everMet(stored.checkpoint, trust)) {
    throw new VerificationError(
      "consistency",
      `this device has seen the log at ${grouped(stored.size)} entries, which this service ` +
        `file's witnesses have not cosigned, and the node shows only ${grouped(head.size)}`,
    );
  }
  return { remembered, newest: { ...stored, expires: head.expires } };
}

/** Keeps the roster of `head`, if that is the one that the stored head lacks. */
export function keepRoster(known: Remembered, head: Head): Remembered {
  const helped = helpedBy(known.head, head);
  return known.head.lacks_roster && !helped.lacks_roster ? { ...known, head: helped } : known;
}

function advance(known: Remembered | undefined, head: Head, tiles: Tiles): Remembered {
  if (!known) return { version: 2, head, revoked: [], tiles: new Map() };
  const used = join(head, known.head, new Map([...tiles, ...known.tiles]));
  if (head.size <= known.head.size) return known;
  const digests = (of: Head) => of.manifest.releases.map((release) => release.compose_sha256);
  const listed = digests(head);
  const gone = digests(known.head).filter((digest) => !listed.includes(digest));
  const revoked = [...new Set([...known.revoked, ...gone])];
  const newest = without(helpedBy(head, known.head), revoked);
  // A node that lags may be unable to serve the full tiles of the last catching up.
  return { version: 2, head: newest, revoked, tiles: used.size ? used : known.tiles };
}

/** Checks that the smaller tree is a prefix of the larger, and returns the full tiles used. */
function join(one: Head, other: Head, offered: Tiles): Tiles {
  if (one.size === other.size && equal(one.root, other.root)) return new Map();
  const [old, later] = one.size <= other.size ? [one, other] : [other, one];
  const full = above(old.size, later.size).filter((tile) => tile.width === WIDTH);
  const missing = full.map((tile) => tile.path).filter((path) => !offered.has(path));
  if (missing.length) throw new MissingTiles(missing);
  let tree: Tree, used: Tiles;
  try {
    tree = new Tree(later.size, later.root, new Map([...offered, ...later.edge]));
    used = new Map(full.map((tile) => [tile.path, tree.tile(tile)]));
  } catch (error) {
    throw asFailureOf("consistency", error); // Tiles are unsigned, so this is no proof of a fork.
  }
  if (!equal(tree.rootAt(old.size), old.root)) {
    throw new Forked(old, later, new Map([...later.edge, ...used]));
  }
  return used;
}

function without(head: Head, revoked: readonly string[]): Head {
  const releases = head.manifest.releases.filter((each) => !revoked.includes(each.compose_sha256));
  return { ...head, manifest: { ...head.manifest, releases } };
}
