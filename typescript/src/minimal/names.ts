/** Finds the one spelling of a route or a model, and writes the names of what was dropped. */

import { LIMITS, NAME_EXTRAS, OTHER_PATHS, PREFIX } from "../generated/table.ts";
import { own } from "./table.ts";

/** Returns the path that a request's target stands for. Its query means nothing. */
export function routeOf(target: string): string {
  const steps = target.split("?", 1)[0]!.split("/").filter(Boolean);
  const bare = `/${steps.join("/")}`.replace(new RegExp(`^${PREFIX}`), "");
  const path = bare.startsWith("/api/") ? bare : `/v1${bare}`;
  return own(OTHER_PATHS, path) ?? path;
}

/** Returns the published name that `name` is a spelling of, if just one is, or else `name`. */
export function modelNamed(name: string, published: readonly string[]): string {
  if (published.includes(name)) return name;
  const wanted = bare(name);
  const [found, ...others] = new Set(published.filter((other) => bare(other) === wanted));
  return found === undefined || others.length ? name : found;
}

function bare(name: string): string {
  return /[^ -~]/.test(name) ? name : name.toLowerCase().replace(new RegExp(NAME_EXTRAS, "g"), "");
}

/** Cuts short and percent-encodes a name that the caller chose. */
export function shown(name: string): string {
  const short = [...name.slice(0, 2 * LIMITS.max_name)].slice(0, LIMITS.max_name).join("");
  return short.replace(/[^\w.~[\]-]/gu, (mark) =>
    "!'()*".includes(mark)
      ? `%${mark.charCodeAt(0).toString(16).toUpperCase()}`
      : encodeURIComponent(mark),
  );
}

/** Lists places, each given innermost name first. What does not fit becomes `...`. */
export function forHeader(places: readonly string[][]): string {
  const distinct = new Set(places.map((place) => place.map(shown).reverse().join(".")));
  const named = [...distinct].sort().join(", ");
  if (named.length <= LIMITS.max_named) return named;
  return `${named.slice(0, named.lastIndexOf(" ", LIMITS.max_named - 4) + 1)}...`;
}
