/** Puts a session behind the signature of `fetch`. */

import { ConfigError, UndersealError } from "../errors.ts";
import { reasonOf } from "../io/deadline.ts";
import { requireSecureRandom } from "../io/random.ts";
import type { Transport } from "../io/transport.ts";
import { webTransport } from "../io/web-transport.ts";
import { checkOptions, type Options } from "../options.ts";
import type { Report } from "../session/report.ts";
import { Session } from "../session/session.ts";
import type { Store } from "../state/store.ts";
import { parseService } from "../verify/index.ts";
import { readRequest, targetOf } from "./request.ts";
import { failedResponse, localResponse, nodeResponse } from "./response.ts";

/** A `fetch` for https://underseal.invalid, whose every request is sealed to a verified node. */
export interface SealedFetch {
  (input: RequestInfo | URL, init?: RequestInit): Promise<Response>;
  /** Whether the service file trusts simulated hardware, which protects nothing. */
  readonly simulated: boolean;
  /** Challenges every node, and throws what a prompt would meet if too few of them pass. */
  verify(signal?: AbortSignal): Promise<Report>;
  /** Challenges every node, and puts a failure in the report instead of throwing it. */
  report(signal?: AbortSignal): Promise<Report>;
  /** Ends the caches' leases, and the work in the background. A program can exit without calling it. */
  close(): void;
}

/** What a platform uses for the options that the app leaves out. */
export interface Defaults {
  readonly apiKey?: string | undefined;
  store(): Store;
  transport(): Transport;
}

let abandoned: FinalizationRegistry<Session> | undefined;

export function createWith(defaults: Defaults, serviceFile: string, options: Options): SealedFetch {
  if (typeof serviceFile !== "string") {
    throw new ConfigError("createFetch takes the text of the service file, as a string");
  }
  checkOptions(options);
  requireSecureRandom();
  const session = new Session(
    parseService(serviceFile),
    { ...options, apiKey: options.apiKey ?? defaults.apiKey },
    {
      store: options.store ?? defaults.store(),
      transport: () => (options.fetch ? webTransport(options.fetch) : defaults.transport()),
    },
  );
  return fetchOf(session);
}

function fetchOf(session: Session): SealedFetch {
  const simulated = session.service.simulated !== null;
  // Every function that the app gets reaches the session through this, and the session never does.
  const held = { session };
  if ("FinalizationRegistry" in globalThis) {
    (abandoned ??= new FinalizationRegistry(closeSession)).register(held, session);
  }

  async function fetch(input: RequestInfo | URL, init?: RequestInit): Promise<Response> {
    let [target, signal] = ["", undefined as AbortSignal | undefined];
    try {
      const request = await readRequest((target = targetOf(input)), input, init);
      if ((signal = request.signal)?.aborted) throw reasonOf(signal);
      const result = await held.session.request(request);
      if (result instanceof Uint8Array) return localResponse(200, result);
      return nodeResponse(result, simulated, signal);
    } catch (error) {
      if (signal?.aborted) throw reasonOf(signal);
      if (error instanceof UndersealError) return failedResponse(target, error);
      throw error;
    }
  }

  return Object.assign(fetch, {
    simulated,
    async verify(signal?: AbortSignal) {
      const [report, error] = await held.session.report(signal);
      if (error) throw error;
      return report;
    },
    report: async (signal?: AbortSignal) => (await held.session.report(signal))[0],
    close: () => held.session.close(),
  });
}

function closeSession(session: Session): void {
  session.close();
}
