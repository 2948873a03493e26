/** Tells which earlier request a new one continues, without keeping the text of either. */

import { sha256 } from "@noble/hashes/sha2.js";

import { toHex, utf8 } from "../formats/bytes.ts";
import { CALLERS, PREAMBLE, TURNS } from "../generated/cache.ts";
import type { Call } from "../minimal/index.ts";
import { type Json, member, type Members, write } from "../minimal/json.ts";
import { DROP, shape, Unfit } from "../minimal/rules.ts";
import { own, routeAt } from "../minimal/table.ts";

/**
 * Returns a digest of the request up to each of its messages, or none if it holds no turns.
 * They are taken as minimised, since apps respell their earlier messages from turn to turn.
 */
export function marks(call: Call): string[] {
  const turns = own<string>(TURNS, call.path);
  if (!turns) return [];
  const { rules } = routeAt(call.path)!;
  const asked = new Map([turns, ...PREAMBLE].map((name) => [name, call.asked(name)]));
  let kept: Members;
  try {
    kept = shape((name) => rules.get(name) ?? DROP, [], asked, []);
  } catch (error) {
    if (error instanceof Unfit) return []; // The table will say what is wrong.
    throw error;
  }
  const messages = (kept.get(turns) ?? []) as Json[];
  kept.delete(turns);
  const callers = CALLERS.map(([name, ...inner]) =>
    (inner as string[]).reduce<Json>(member, call.asked(name)),
  );
  const digest = sha256.create().update(utf8(write([call.path, call.model, callers, kept])));
  return messages.map((each) =>
    toHex(
      digest
        .update(utf8(write(each)))
        .clone()
        .digest(),
    ),
  );
}
