/** Runs a verifier in a worker, or in this thread where none can start. The verdict is the same. */

import { FormatError, NetworkError } from "../errors.ts";
import { reason } from "../formats/bytes.ts";
import type { Answer, Call, Verdict } from "./verdict.ts";

type Judge<A extends unknown[], T> = (...args: A) => Verdict<T>;
/** Returns nothing once its worker has died. */
type Thread<T> = (args: unknown[]) => Promise<Verdict<T> | undefined>;

interface Port {
  post(call: Call): void;
  idle(): void;
}

export function offThread<A extends unknown[], T>(
  loadScript: () => Promise<{ default: string }>,
  loadModule: () => Promise<{ default: Judge<A, T> }>,
): (...args: A) => Promise<T> {
  let thread: Thread<T> | undefined;
  return async (...args) => {
    if (!thread && (typeof Worker === "function" || nodeThreads())) {
      const script = await loaded(loadScript);
      thread ??= start(script);
    }
    const verdict = (await thread?.(args)) ?? (await loaded(loadModule))(...args);
    if ("refused" in verdict) throw new FormatError(verdict.refused);
    return verdict.accepted;
  };
}

async function loaded<T>(load: () => Promise<{ default: T }>): Promise<T> {
  try {
    return (await load()).default;
  } catch (error) {
    throw new NetworkError(`a hardware vendor's verifier did not load: ${reason(error)}`);
  }
}

function start<T>(script: string): Thread<T> {
  // By number, not order: a browser's worker that throws goes on, and its error may come late.
  const waiting = new Map<number, (verdict?: Verdict<T>) => void>();
  let calls = 0;
  let port: Port | undefined;

  function answered([id, verdict]: Answer): void {
    waiting.get(id)?.(verdict as Verdict<T>);
    waiting.delete(id);
    if (!waiting.size) port?.idle();
  }

  function died(): void {
    port = undefined;
    for (const resolve of waiting.values()) resolve();
    waiting.clear();
  }

  try {
    port = (typeof Worker === "function" ? inBrowser : inNode)(script, answered, died);
  } catch {
    // A page's content security policy, or Node's permissions, can forbid workers.
  }
  return (args) =>
    new Promise((resolve) => {
      if (!port) return resolve(undefined);
      port.post([++calls, args]);
      waiting.set(calls, resolve);
    });
}

function inBrowser(script: string, answered: (answer: Answer) => void, died: () => void): Port {
  const url = URL.createObjectURL(new Blob([script], { type: "text/javascript" }));
  const worker = new Worker(url, { type: "module" });
  worker.onmessage = (event: MessageEvent<Answer>) => answered(event.data);
  worker.onerror = worker.onmessageerror = (event: Event) => {
    event.preventDefault();
    worker.terminate();
    died();
  };
  return { post: (call) => worker.postMessage(call), idle: () => URL.revokeObjectURL(url) };
}

function inNode(script: string, answered: (answer: Answer) => void, died: () => void): Port {
  const worker = new (nodeThreads()!.Worker)(script, { eval: true, execArgv: [] });
  worker.on("message", answered).on("error", died).on("exit", died);
  return {
    post(call) {
      worker.ref();
      worker.postMessage(call);
    },
    idle: () => worker.unref(), // So that the program can end.
  };
}

/** Asks Node without an import, which a bundler for browsers would try to follow. */
export function nodeThreads(): typeof import("node:worker_threads") | undefined {
  return globalThis.process?.getBuiltinModule?.("node:worker_threads");
}
