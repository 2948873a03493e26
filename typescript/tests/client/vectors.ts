import { existsSync, readFileSync } from "node:fs";

export function vector<T>(name: string): T {
  const url = new URL(`../../../docs/vectors/${name}.json`, import.meta.url);
  return JSON.parse(readFileSync(url, "utf8")) as T;
}

/** Public vectors are kept outside the repository. Without them a test is skipped, but not in CI. */
export function publicVector<T>(name: string): T | undefined {
  const url = new URL(`../../../../shared/data/${name}.json`, import.meta.url);
  if (!existsSync(url) && !process.env.UNDERSEAL_NO_SKIPS) return undefined;
  return JSON.parse(readFileSync(url, "utf8")) as T;
}
