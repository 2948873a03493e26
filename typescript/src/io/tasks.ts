/** Runs asynchronous work one at a time, or side by side. */

import { type Caller, monotonic } from "./deadline.ts";

export class Mutex {
  #last: Promise<void> = Promise.resolve();

  /** Runs `work` after all that came before it. `wait` may give up on that by throwing. */
  async run<T>(work: () => T | Promise<T>, wait = (turn: Promise<void>) => turn): Promise<T> {
    const turn = this.#last;
    let release!: () => void;
    const released = new Promise<void>((resolve) => (release = resolve));
    this.#last = turn.then(() => released);
    try {
      await wait(turn);
      return await work();
    } finally {
      release();
    }
  }
}

/** Works on `width` items at a time. After an error no more begin, and it waits for the rest. */
export async function sideBySide<T>(
  items: readonly T[],
  width: number,
  work: (item: T) => Promise<void>,
): Promise<void> {
  const errors: unknown[] = [];
  const queue = items.values();
  const worker = async () => {
    for (const item of queue) {
      if (!errors.length) await work(item).catch((error: unknown) => errors.push(error));
    }
  };
  await Promise.all(items.slice(0, width).map(worker));
  if (errors.length) throw errors[0];
}

/** Returns a handler that swallows errors of one kind, and throws the rest again. */
export function ignoring(kind: abstract new (...args: never[]) => Error) {
  return (error: unknown): undefined => {
    if (!(error instanceof kind)) throw error;
  };
}

/** Works through items with a break every 30 ms, so that a page still paints and streams flow. */
export async function inSlices<T>(
  items: readonly T[],
  work: (item: T, place: number) => void,
): Promise<void> {
  let began = monotonic();
  for (const [place, item] of items.entries()) {
    work(item, place);
    if (monotonic() < began + 0.03) continue;
    await new Promise((resolve) => setTimeout(resolve));
    began = monotonic();
  }
}

/** Lets work run on until its caller stops it. Any other error is a bug, and is not hidden. */
export function detach(work: Promise<unknown>, caller: Caller): void {
  void work.catch((error: unknown) => {
    if (!caller.signal?.aborted) throw error;
  });
}
