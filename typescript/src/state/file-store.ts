/**
 * Keeps state in files that processes share.
 *
 * Node has no file lock that ends with its process, and one that times out lets two writers in. So
 * each record is a folder with its text in `ID.json`, and an empty `ID.head` that says which text
 * counts. A writer renames the head from the ID that it read, which only one writer can do.
 */

import { readdirSync, readFileSync } from "node:fs";
import { mkdir, open, readdir, rename, rm } from "node:fs/promises";
import { homedir } from "node:os";
import { join as joinPath, resolve } from "node:path";

import { toHex } from "../formats/bytes.ts";
import { randomBytes } from "../io/random.ts";
import type { Store } from "./store.ts";

const HEAD = ".head";
const MAX_READS = 100;

/** Returns a folder beside the Python client's state. The two share none, as they lock differently. */
export function defaultDirectory(): string {
  const { UNDERSEAL_STATE_DIR, LOCALAPPDATA, XDG_STATE_HOME } = process.env;
  const bases: Partial<Record<string, string>> = {
    win32: LOCALAPPDATA,
    darwin: joinPath(homedir(), "Library", "Application Support"),
  };
  const base = bases[process.platform] || XDG_STATE_HOME || joinPath(homedir(), ".local", "state");
  return joinPath(UNDERSEAL_STATE_DIR || joinPath(base, "underseal"), "node");
}

export function fileStore(directory: string): Store {
  const root = resolve(directory);
  const place = (name: string) => joinPath(root, name);
  const cached = new Map<string, { id: string; value: string }>();

  function read(name: string): { id: string; value: string } | undefined {
    for (let reads = 0; reads < MAX_READS; reads++) {
      const files = unlessMissing(() => readdirSync(place(name)));
      if (!files) return undefined;
      const id = files.find((file) => file.endsWith(HEAD))?.slice(0, -HEAD.length);
      if (id === undefined) continue;
      if (cached.get(name)?.id === id) return cached.get(name);
      const path = joinPath(place(name), `${id}.json`);
      const value = unlessMissing(() => readFileSync(path, "utf8"));
      if (value !== undefined) return cached.set(name, { id, value }).get(name);
    }
    throw new Error("its files are incomplete; restore the folder, or delete it");
  }

  async function swap(name: string, expected: string | undefined, value: string) {
    const known = read(name);
    if (known?.value !== expected) return false;
    const count = known ? parseInt(known.id) + 1 : 0;
    const id = `${count}-${toHex(randomBytes(12))}`;
    // The first text comes with its folder, and a folder cannot be renamed over a full one.
    const folder = known ? place(name) : `${place(name)}.${id}`;
    const inside = (file: string) => joinPath(folder, file);
    if (!known) {
      await mkdir(folder, { recursive: true, mode: 0o700 });
      await write(inside(id + HEAD), "");
    }
    await write(inside(`${id}.json`), value);
    await sync(folder);
    try {
      if (known) await rename(inside(known.id + HEAD), inside(id + HEAD));
      else await rename(folder, place(name));
    } catch (error) {
      await rm(known ? inside(`${id}.json`) : folder, { recursive: true, force: true });
      if (read(name)?.id === known?.id) throw error;
      return false;
    }
    await sync(known ? folder : root);
    for (const file of await readdir(place(name))) {
      const outdated = parseInt(file) <= count && !file.startsWith(id);
      if (outdated) await rm(joinPath(place(name), file), { force: true });
    }
    return true;
  }

  return { get: (name) => Promise.resolve().then(() => read(name)?.value), swap, place };
}

function unlessMissing<T>(work: () => T): T | undefined {
  try {
    return work();
  } catch (error) {
    if ((error as NodeJS.ErrnoException).code === "ENOENT") return undefined;
    throw error;
  }
}

async function write(path: string, value: string): Promise<void> {
  const file = await open(path, "wx", 0o600);
  try {
    await file.writeFile(value);
    await file.sync();
  } finally {
    await file.close();
  }
}

async function sync(folder: string): Promise<void> {
  if (process.platform === "win32") return; // It cannot open a folder.
  const handle = await open(folder, "r");
  await handle.sync().finally(() => handle.close());
}
