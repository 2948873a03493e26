// Builds the page, and serves it on loopback with a service file: node serve.mjs SERVICE_FILE
import { readFile } from "node:fs/promises";
import { build, preview } from "vite";

/** `service` gives the service file's text. It returns Vite's server. */
export async function serve(service, outDir = "dist", port = 4173) {
  const settings = {
    root: import.meta.dirname,
    logLevel: "error",
    build: { outDir, emptyOutDir: true },
  };
  const serviceFile = {
    name: "service-file",
    configurePreviewServer({ middlewares }) {
      middlewares.use("/service.toml", async (_, response) => response.end(await service()));
    },
  };
  await build(settings);
  return preview({ ...settings, plugins: [serviceFile], preview: { host: "127.0.0.1", port } });
}

if (process.argv[1] === import.meta.filename) {
  const text = await readFile(process.argv[2], "utf8");
  const server = await serve(() => text);
  console.log(`Open ${server.resolvedUrls.local[0]} in a browser. Ctrl-C stops it.`);
}
