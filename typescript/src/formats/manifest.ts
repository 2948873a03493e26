/** A log entry, which lists all that clients accept right now, and the roster that it names. */

import { FormatError } from "../errors.ts";
import { Entry, type Node, Outline, Roster } from "../generated/records.ts";
import { KINDS } from "../generated/workload.ts";
import { digest } from "./bytes.ts";
import { fromJson, fromParsed, parseJson } from "./schema.ts";

const WHAT = "the manifest";

/** Reads an entry without its releases of unknown kinds, which must not stop the others' users. */
export function readEntry(data: Uint8Array): Entry {
  const parsed = parseJson(data, WHAT) as { releases?: unknown[] };
  const outline = fromParsed(parsed, Outline, WHAT);
  if (outline.version !== 2) {
    const who = outline.version > 2 ? "this app" : "the publisher";
    throw new FormatError(`the log's last entry is of another version; ${who} must upgrade`);
  }
  const known = outline.releases.map(({ workload }) => Object.hasOwn(KINDS, workload));
  const releases = parsed.releases?.filter((_, at) => known[at]);
  const entry = fromParsed({ ...parsed, ...(releases && { releases }) }, Entry, WHAT);
  for (const { workload, images } of entry.releases) {
    const platforms: readonly string[] = KINDS[workload as keyof typeof KINDS].platforms;
    if (!images.every((image) => platforms.includes(image.platform))) {
      throw new FormatError(`${WHAT} has an image that is not one of the workload ${workload}`);
    }
  }
  return entry;
}

export function readRoster(roster: Uint8Array, sha256: string): readonly Node[] {
  if (digest(roster) !== sha256) {
    throw new FormatError("the roster is not the one that the manifest names");
  }
  const { nodes } = fromJson(roster, Roster, "the roster");
  // One machine could then count as two.
  if (new Set(nodes.map(({ name }) => name)).size < nodes.length) {
    throw new FormatError("a node is listed twice in the roster");
  }
  return nodes;
}
