/** The `log` check: the manifest is the last leaf of a checkpoint that was witnessed recently. */

import { FormatError } from "../errors.ts";
import { equal, grouped } from "../formats/bytes.ts";
import { readEntry, readRoster } from "../formats/manifest.ts";
import type { Head, LogEvidence, LogTrust } from "../generated/records.ts";
import { leafHash, rootFromInclusion } from "../tlog/merkle.ts";
import { parseProof } from "../tlog/note.ts";
import { Tree } from "../tlog/tree.ts";
import { asFailureOf } from "./checking.ts";
import { openCheckpoint, quorum } from "./witnesses.ts";

export function verifyLog(stapled: LogEvidence, trust: LogTrust, now: number): Head {
  try {
    const { index, path, note } = parseProof(stapled.proof);
    const { origin, size, root } = openCheckpoint(note, trust);
    const witnessed = quorum(note, trust, now);
    // An earlier leaf was published too, but a later one may have withdrawn what it lists.
    if (index !== size - 1) throw new FormatError("the manifest is not the log's last entry");
    if (!equal(rootFromInclusion(leafHash(stapled.manifest), index, size, path), root)) {
      throw new FormatError("the manifest is not in the log");
    }
    const { edge } = new Tree(size, root, stapled.tiles);
    const { roster, ...entry } = readEntry(stapled.manifest);
    const head: Head = {
      size,
      root,
      manifest: { ...entry, nodes: [] },
      expires: witnessed.expires,
      summary: `entry ${grouped(index)} is the last in ${origin}, ${witnessed.summary}`,
      checkpoint: note.whole,
      edge,
      roster_sha256: roster,
      lacks_roster: true,
    };
    return stapled.roster ? withRoster(head, stapled.roster) : head;
  } catch (error) {
    throw asFailureOf("log", error);
  }
}

/** Takes in the roster's bytes, or throws a `FormatError` if they are not those named. */
export function withRoster(head: Head, roster: Uint8Array): Head {
  const nodes = readRoster(roster, head.roster_sha256);
  return { ...head, manifest: { ...head.manifest, nodes }, lacks_roster: false };
}

/** Borrows another head's nodes if it has none. They count if the roster is the same. */
export function helpedBy(head: Head, other?: Head): Head {
  if (!other || !head.lacks_roster) return head;
  return {
    ...head,
    manifest: { ...head.manifest, nodes: other.manifest.nodes },
    lacks_roster: other.lacks_roster || other.roster_sha256 !== head.roster_sha256,
  };
}
