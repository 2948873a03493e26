/** What the device had verified of the node that gave an answer, or why no node gave one. */

import { UndersealError } from "../errors.ts";
import type { Model } from "../generated/records.ts";
import type { Reliance, VerifiedNode } from "../verify/index.ts";

export interface Receipt {
  readonly node: string;
  readonly release: string;
  readonly compose_sha256: string;
  /** The manifest that listed this node and this release. */
  readonly log_entry: number;
  readonly model: string;
  /** Null where the release names the weights but does not pin them. */
  readonly weights_sha256: string | null;
  readonly shared_cache: boolean;
  readonly simulated: boolean;
  readonly trusted: readonly Reliance[];
  /** The node was asked to keep this conversation, and can link its turns. */
  readonly cache: boolean;
}

/** A response, or an error of the OpenAI or Anthropic SDK. */
interface WithHeaders {
  readonly headers?: unknown;
}

// By the `Headers` object, which an SDK's error keeps too. Any server could set a header's text.
export const marks = new WeakMap<object, Receipt | UndersealError>();

/** Returns the receipt of a response, or of an SDK's error, if a verified node answered. */
export function receipt(response: WithHeaders): Receipt | undefined {
  const mark = marks.get(response.headers as object);
  return mark instanceof Error ? undefined : mark;
}

/** Returns the error behind a response or an SDK's error, if no node answered. */
export function failure(outcome: unknown): UndersealError | undefined {
  const mark = marks.get((outcome as WithHeaders | undefined)?.headers as object) ?? outcome;
  return mark instanceof UndersealError ? mark : undefined;
}

export function receiptOf(
  node: VerifiedNode,
  model: Model,
  simulated: boolean,
  cache: boolean,
): Receipt {
  return {
    node: node.name,
    release: node.release.name,
    compose_sha256: node.release.compose_sha256,
    log_entry: node.head.size - 1,
    model: model.name,
    weights_sha256: !model.backend || model.backend.pins_weights ? model.weights_sha256 : null,
    shared_cache: model.shared_cache,
    simulated,
    trusted: node.trusted.map(({ party, could }) => ({ party, could })),
    cache,
  };
}
