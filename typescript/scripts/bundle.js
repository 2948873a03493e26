/**
 * Bundles the package with its libraries, so that users run the versions that were tested, and a
 * page loads one copy of each. src/vendors/index.ts says why the verifiers are bundled apart.
 */

import { mkdir, readdir, readFile, rm, writeFile } from "node:fs/promises";
import { join, resolve } from "node:path";

import { build } from "esbuild";

const ROOT = resolve(import.meta.dirname, "..");
const VENDORS = join(ROOT, "src/vendors");

/** Has one library import other files in place of those that it names. */
const swapping = (library, swaps) => ({
  name: library,
  setup(bundler) {
    bundler.onResolve({ filter: /./ }, ({ path, importer }) =>
      importer.includes(`/${library}/`) && swaps[path] ? { path: join(ROOT, swaps[path]) } : null,
    );
  },
});

const plugins = [
  // Our signatures, our memory of what was parsed, and only the schemas that it reads.
  swapping("dcap-qvl", {
    "./crypto-compat": "src/vendors/dcap-crypto.ts",
    "@peculiar/asn1-schema": "src/vendors/asn1.ts",
    "@peculiar/asn1-x509": "scripts/few-schemas.js",
    "./collateral": "scripts/no-downloads.js",
    "bn.js": "node_modules/asn1.js/node_modules/bn.js/lib/bn.js", // It only hands these to asn1.js.
  }),
  // Less of what this client never calls: the coding of whole messages.
  swapping("ohttp-ts", { "bhttp-ts": "scripts/no-bhttp.js" }),
];

const packages = new Set();

async function bundle(options) {
  const common = { absWorkingDir: ROOT, bundle: true, target: "es2022", legalComments: "none" };
  const { outputFiles, metafile } = await build({ ...common, metafile: true, plugins, ...options });
  for (const path of Object.keys(metafile.inputs)) {
    const folder = /.*node_modules\/(@[^/]+\/)?[^/]+/.exec(path)?.[0];
    if (folder && !path.startsWith("(disabled)")) packages.add(join(ROOT, folder));
  }
  return outputFiles?.[0].text;
}

function verifier(platform, format, use) {
  const contents = `import { verify as quote } from "./${platform}.ts";
    import { verify as gpus } from "./nvidia.ts";
    import { judging, serve } from "./verdict.ts";
    ${use}(judging((what, ...args) => (what === "gpus" ? gpus : quote)(...args)));`;
  return bundle({ stdin: { contents, resolveDir: VENDORS }, format, minify: true, write: false });
}

async function bundleVendors() {
  const folder = join(VENDORS, "bundled");
  await mkdir(folder, { recursive: true });
  const write = (name, text) => writeFile(join(folder, name), text);
  for (const name of ["tdx", "snp"]) {
    const script = await verifier(name, "iife", "serve");
    await write(`${name}.worker.js`, `export default ${JSON.stringify(script)};\n`);
    await write(`${name}.worker.d.ts`, "declare const script: string;\nexport default script;\n");
    await write(`${name}.js`, await verifier(name, "esm", "export default "));
    await write(
      `${name}.d.ts`,
      'import type { Verdict } from "../verdict.js";\n' +
        'export default function (what: "quote" | "gpus", ...args: unknown[]): Verdict<unknown>;\n',
    );
  }
  // Apart, since esbuild would keep them with the rest of their library, which every page loads.
  await bundle({
    entryPoints: ["src/ohttp/ciphers.ts"],
    format: "esm",
    outfile: join(folder, "ciphers.js"),
  });
  await write("ciphers.d.ts", 'export * from "../../ohttp/ciphers.js";\n');
}

async function notice(folder) {
  const { name, version, license } = JSON.parse(await readFile(join(folder, "package.json")));
  const file = (await readdir(folder)).find((each) => /^licen[cs]e/i.test(each));
  return `${name} ${version} (${license})\n\n${file ? await readFile(join(folder, file)) : ""}`;
}

await rm(join(ROOT, "dist"), { recursive: true, force: true });
await bundleVendors();
await bundle({
  entryPoints: ["src/index.ts", "src/node.ts"],
  external: ["node:*"],
  format: "esm",
  outdir: "dist",
  splitting: true,
});
const notices = await Promise.all([...packages].sort().map(notice));
await writeFile(
  join(ROOT, "dist/LICENSES.txt"),
  [await readFile(join(ROOT, "../LICENSE")), ...notices].join("\n\n"),
);
