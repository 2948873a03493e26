/** What the device tells an app that asks for the service's models. */

import type { Model } from "../generated/records.ts";
import { type Deadline, LONG_AGO, posixTime } from "../io/deadline.ts";
import type { Roster } from "./roster.ts";
import type { Verifier } from "./verifier.ts";

/**
 * Returns the releases' models, the names of those that a node serves, and their images. First come
 * those that a verified node has, and then those that the roster gives to a node.
 */
export async function modelsOf(
  verifier: Verifier,
  roster: Roster,
  deadline: Deadline,
): Promise<[Model[], Set<string>, string[]]> {
  const [node, { cache }] = [await verifier.anyNode(LONG_AGO, deadline), verifier];
  const head = (await cache.history.newest()) ?? node.head;
  const nodes = [
    node,
    ...[...cache.latest.keys()].flatMap((name) => cache.valid(name, head) ?? []),
  ];
  const seen = nodes.flatMap((each) =>
    [...each.models.values()].filter(({ name }) => roster.serves(each, name)),
  );
  const spellings = new Set(seen.map((model) => JSON.stringify(model)));
  const given = new Set(head.manifest.nodes.flatMap((each) => each.models));
  const rank = (model: Model) =>
    2 * Number(spellings.has(JSON.stringify(model))) + Number(given.has(model.name));
  const releases = head.manifest.releases.filter((release) => release.expires > posixTime());
  const models = [...releases].reverse().flatMap((release) => release.models);
  return [
    models.sort((one, other) => rank(other) - rank(one)),
    new Set([...given, ...seen.map((model) => model.name)]),
    releases.flatMap((release) => release.containers),
  ];
}
