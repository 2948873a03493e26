/** Bundles each vendor's verifier with its libraries. src/vendors/index.ts says why. */

import { mkdir, readdir, readFile, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { fileURLToPath } from "node:url";

import { build } from "esbuild";

const VENDORS = fileURLToPath(new URL("../src/vendors", import.meta.url));
const SWAPS = { "./crypto-compat": "dcap-crypto.ts", "@peculiar/asn1-schema": "asn1.ts" };

/** Gives dcap-qvl our signatures and our memory of what was parsed. */
export const forDcap = {
  name: "for-dcap",
  setup(bundler) {
    bundler.onResolve({ filter: /crypto-compat$|asn1-schema$/ }, ({ path, importer }) =>
      importer.includes("dcap-qvl") ? { path: join(VENDORS, SWAPS[path]) } : undefined,
    );
  },
};

const packages = new Set();

async function bundle(name, format, use) {
  const contents = `import { verify } from "./${name}.ts";
    import { judging, serve } from "./verdict.ts";
    ${use}(judging(verify));`;
  const { outputFiles, metafile } = await build({
    stdin: { contents, resolveDir: VENDORS },
    absWorkingDir: VENDORS,
    bundle: true,
    format,
    target: "es2022",
    minify: true,
    legalComments: "none",
    metafile: true,
    plugins: [forDcap],
    write: false,
  });
  for (const path of Object.keys(metafile.inputs)) {
    const folder = /.*node_modules\/(@[^/]+\/)?[^/]+/.exec(path)?.[0];
    if (folder && !path.startsWith("(disabled)")) packages.add(join(VENDORS, folder));
  }
  return outputFiles[0].text;
}

async function notice(folder) {
  const { name, version, license } = JSON.parse(await readFile(join(folder, "package.json")));
  const file = (await readdir(folder)).find((each) => /^licen[cs]e/i.test(each));
  return `${name} ${version} (${license})\n\n${file ? await readFile(join(folder, file)) : ""}`;
}

export async function bundleVendors(folder = join(VENDORS, "bundled")) {
  await mkdir(folder, { recursive: true });
  const write = (name, text) => writeFile(join(folder, name), text);
  for (const name of ["tdx", "snp", "nvidia"]) {
    const script = await bundle(name, "iife", "serve");
    await write(`${name}.worker.js`, `export default ${JSON.stringify(script)};\n`);
    await write(`${name}.worker.d.ts`, "declare const script: string;\nexport default script;\n");
    await write(`${name}.js`, await bundle(name, "esm", "export default "));
    await write(
      `${name}.d.ts`,
      `import type { verify } from "../${name}.js";\n` +
        'import type { Verdict } from "../verdict.js";\n' +
        "export default function (...args: Parameters<typeof verify>): Verdict<ReturnType<typeof verify>>;\n",
    );
  }
  const notices = await Promise.all([...packages].sort().map(notice));
  await write("LICENSES.txt", notices.join("\n\n"));
}

if (process.argv[1] === fileURLToPath(import.meta.url)) await bundleVendors(process.argv[2]);
