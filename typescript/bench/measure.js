/** Takes one figure of the built package for bench/cost/typescript.py, and prints it as JSON. */

import { Buffer } from "node:buffer";
import { readFileSync } from "node:fs";
import { gzipSync } from "node:zlib";

import { createFetch } from "underseal";

const SEALED = "https://underseal.invalid";

/** Returns the CPU seconds of all threads, and what the work gave. */
async function timed(work) {
  const before = process.cpuUsage();
  const result = await work();
  const { user, system } = process.cpuUsage(before);
  return [(user + system) / 1e6, result];
}

const mainThread = () => parseInt(readFileSync("/proc/thread-self/schedstat", "utf8")) / 1e9;

const FIGURES = {
  /** The gzipped bytes of each file that a page's bundler makes, by its source. */
  async sizes() {
    const { build } = await import("esbuild");
    const { outputFiles, metafile } = await build({
      stdin: { contents: 'export * from "underseal"', resolveDir: import.meta.dirname },
      ...{ bundle: true, splitting: true, minify: true, format: "esm", outdir: "." },
      ...{ metafile: true, write: false },
    });
    const sizes = { start: 0 };
    for (const [path, { entryPoint = "" }] of Object.entries(metafile.outputs)) {
      const { contents } = outputFiles.find((file) => file.path.endsWith(`/${path}`));
      const later = /dist\/(.*)-\w{8}\.js$/.exec(entryPoint)?.[1];
      sizes[later ?? "start"] = gzipSync(contents).length + (later ? 0 : sizes.start);
    }
    return sizes;
  },

  /** A listing needs one verified node, and nothing else. */
  async first(service) {
    const text = readFileSync(service, "utf8");
    new globalThis.Response(); // Node loads its `fetch` here, as it would for any app.
    const before = mainThread();
    const [all, { status }] = await timed(() => createFetch(text)(`${SEALED}/v1/models`));
    return [mainThread() - before, all, status];
  },

  /** The two ways take turns, after one round that is not counted. */
  async stream(service, direct, path, body, rounds) {
    const ways = [
      [createFetch(readFileSync(service, "utf8")), SEALED],
      [globalThis.fetch, direct],
    ];
    const figures = [[], []];
    for (let round = 0; round <= rounds; round++) {
      for (const [place, [fetch, origin]] of ways.entries()) {
        const [cost, [status, pieces]] = await timed(async () => {
          const response = await fetch(origin + path, { method: "POST", body });
          const pieces = [];
          for await (const piece of response.body) pieces.push(piece);
          return [response.status, pieces];
        });
        if (round) figures[place].push([cost, status, Buffer.concat(pieces).toString()]);
      }
    }
    return figures;
  },
};

const [name, ...rest] = process.argv.slice(2);
console.log(JSON.stringify(await FIGURES[name](...rest)));
