/**
 * The conversations whose cache a node keeps, and the node of each.
 *
 * A request continues a lease only if it begins with all of the lease's last request. A shared
 * opening is not enough: it would put an app's unrelated prompts on one node for one draw, and would
 * let one of its users time guesses against another's cache.
 */

import { UndersealError } from "../errors.ts";
import { equal, toHex } from "../formats/bytes.ts";
import * as cache from "../generated/cache.ts";
import type { Model } from "../generated/records.ts";
import { AT_ONCE } from "../generated/session.ts";
import { Deadline, posixTime } from "../io/deadline.ts";
import { randomBytes } from "../io/random.ts";
import { ignoring, sideBySide } from "../io/tasks.ts";
import type { Call, Fields } from "../minimal/index.ts";
import { own } from "../minimal/table.ts";
import { seal } from "../ohttp/seal.ts";
import type { VerifiedNode } from "../verify/index.ts";
import { marks } from "./conversation.ts";
import type { Relay } from "./relay.ts";
import { SealedResponse } from "./sealed-response.ts";

interface Lease {
  /** Unset until a node that keeps caches has answered. */
  node?: string | undefined;
  /** Its handle, and the one key that it is sealed to. */
  given?: { readonly key: Uint8Array; readonly handle: string };
  /** By the wall clock, which goes on while the device sleeps. */
  used: number;
}

/** One request's part in a lease. */
export interface LeaseTurn {
  /** Where it goes with no draw, unless it is the first. */
  readonly node: string | undefined;
  fields(node: VerifiedNode, model: Model): Fields;
  /** Moves the lease to the node whose answer has begun. */
  answered(node: VerifiedNode, model: Model): void;
  end(whole: boolean): void;
}

export function keepsCache(model: Model): boolean {
  return model.abilities?.includes("cache") ?? false;
}

/** Whether a node honours a handle. */
export function isKept(model: Model, path: string): boolean {
  return keepsCache(model) && !!own<readonly string[]>(cache.KEPT, model.server)?.includes(path);
}

/** Nothing here is written to the store. */
export class Leases {
  /** By the mark of its last request. */
  readonly #byMark = new Map<string, Lease>();
  readonly #byHandle = new Map<string, [VerifiedNode, Lease]>();

  /** Continues the call's lease, or begins one. A call that is no conversation has none. */
  turn(call: Call): LeaseTurn | undefined {
    const longestFirst = marks(call).reverse();
    const [last] = longestFirst;
    if (!last) return undefined;
    const continued = longestFirst.find((mark) => isLive(this.#byMark.get(mark)));
    const lease: Lease = continued ? this.#byMark.get(continued)! : { used: 0 };
    if (continued) this.#byMark.delete(continued);
    lease.used = posixTime();
    put(this.#byMark, last, lease);
    const held = lease.node;
    return {
      node: held,
      fields: (node, model) =>
        isKept(model, call.path) ? [[cache.FIELD, this.#handle(lease, node)]] : [],
      answered: (node, model) => {
        lease.node = isKept(model, call.path) ? node.name : undefined;
      },
      end: (whole) => {
        lease.used = posixTime();
        // A user who rewords a failed turn must not earn the relay that failed it a new draw.
        if (!whole && held && lease.node && !this.#byMark.has(continued!)) {
          put(this.#byMark, continued!, { node: lease.node, used: lease.used });
        }
      },
    };
  }

  /** Returns how many live leases have a node. */
  count(): number {
    return [...this.#byMark.values()].filter((lease) => lease.node && isLive(lease)).length;
  }

  /** Tells the nodes to end the leases, newest first. */
  async close(relay: Relay): Promise<void> {
    const live = [...this.#byHandle].filter(([, [, lease]]) => isLive(lease)).reverse();
    this.#byHandle.clear();
    this.#byMark.clear();
    const deadline = Deadline.in(cache.CLOSING);
    // This key has had the handle already, so the node need not be verified again.
    const end = async (handle: string, node: VerifiedNode) => {
      if (deadline.passed) return;
      const sealed = await seal(node.key, "DELETE", cache.PATH, [[cache.FIELD, handle]]);
      const reply = await relay.post(node.name, sealed, deadline, true);
      await new SealedResponse(reply, sealed, cache.LONGEST_REPLY).drain(deadline);
    };
    await sideBySide(live, AT_ONCE, ([handle, [node]]) =>
      end(handle, node).catch(ignoring(UndersealError)),
    );
  }

  /** Returns a lease's handle. Each key gets a new one, so no node learns another's. */
  #handle(lease: Lease, node: VerifiedNode): string {
    const key = node.key.publicKey;
    if (!lease.given || !equal(lease.given.key, key)) {
      lease.given = { key, handle: toHex(randomBytes(cache.HANDLE_SIZE)) };
    }
    put(this.#byHandle, lease.given.handle, [node, lease]);
    return lease.given.handle;
  }
}

function isLive(lease: Lease | undefined): boolean {
  return !!lease && Math.abs(posixTime() - lease.used) < cache.IDLE;
}

/** Adds an entry as the newest, and forgets the oldest if there are then too many. */
function put<V>(table: Map<string, V>, key: string, value: V): void {
  table.delete(key);
  table.set(key, value);
  if (table.size > cache.MAX_LEASES) table.delete(table.keys().next().value!);
}
