/** Reads and writes multipart/form-data (RFC 7578), as the audio routes take it. */

import { sha256 } from "@noble/hashes/sha2.js";

import { Refusal } from "../errors.ts";
import { concat, toHex, utf8 } from "../formats/bytes.ts";
import { AUDIO_FORMATS, LIMITS } from "../generated/table.ts";
import { type Json, type Members, parse, type Upload, write } from "./json.ts";
import { own, type Rule } from "./table.ts";

const SCALAR = /^(?:true|false|-?(?:0|[1-9]\d{0,18})(?:\.\d+)?(?:e[+-]?\d{1,3})?)$/;
const PARAMETER = /;[ \t-\r]*([\w*-]+)=(?:"((?:[^"\\]|\\[^\n])*)"|([^; \t-\r]*))/g;
const NOT_TEXT = ["flag", "number", "integer", "refuse", "usual"];

function malformed(reason: string): Refusal {
  const message = `the request is not valid multipart/form-data: ${reason}`;
  return new Refusal(400, "invalid_form", message);
}

function parseHeader(header: string): [string, Map<string, string>] {
  const found = [...header.matchAll(PARAMETER)];
  return [
    header.split(";", 1)[0]!.trim().toLowerCase(),
    new Map(found.map(([, name, quoted, bare]) => [name!.toLowerCase(), quoted ?? bare!])),
  ];
}

function startsWith(body: Uint8Array, part: Uint8Array, at: number): boolean {
  return part.every((byte, offset) => body[at + offset] === byte);
}

/** The delimiter has one CR, at its start, so no byte is compared more than twice. */
function find(body: Uint8Array, delimiter: Uint8Array, from: number): number {
  let at = from - 1;
  do at = body.indexOf(delimiter[0]!, at + 1);
  while (at >= 0 && !startsWith(body, delimiter, at));
  return at;
}

/** Reads a form into the shape of a JSON request, so that the same rules apply. */
export function readForm(
  contentType: string,
  body: Uint8Array,
  table: ReadonlyMap<string, Rule>,
): Members {
  const [type, parameters] = parseHeader(contentType.slice(0, LIMITS.max_part_head));
  const boundary = parameters.get("boundary") ?? "";
  if (type !== "multipart/form-data" || !/^[ -~]+$/.test(boundary)) {
    throw malformed("its Content-Type must say so and name the boundary");
  }
  const delimiter = utf8(`\r\n--${boundary}`);
  let start = startsWith(body, delimiter.subarray(2), 0) ? -2 : find(body, delimiter, 0);
  const form: Members = new Map();
  for (let parts = 0; parts <= LIMITS.max_parts; parts++) {
    if (start === -1) throw malformed("the closing boundary is missing");
    start += delimiter.length;
    if (startsWith(body, utf8("--"), start)) return form;
    const end = find(body, delimiter, start);
    if (end !== -1) addPart(form, body.subarray(start, end), table);
    start = end;
  }
  throw new Refusal(413, "too_large", `the form has more than ${LIMITS.max_parts} parts`);
}

function addPart(form: Members, part: Uint8Array, table: ReadonlyMap<string, Rule>): void {
  const top = String.fromCharCode(...part.subarray(0, LIMITS.max_part_head));
  const blank = top.indexOf("\r\n\r\n");
  const headers = new Map<string, string>();
  for (const line of top.slice(0, blank).split("\r\n")) {
    const [name, ...value] = line.split(":");
    headers.set(name!.toLowerCase(), value.join(":").trim());
  }
  const [, disposition] = parseHeader(headers.get("content-disposition") ?? "");
  const name = disposition.get("name");
  if (blank < 0 || !name) throw malformed("a part has no name");
  if (!/^(?:binary|8bit)$/i.test(headers.get("content-transfer-encoding") ?? "binary")) {
    throw malformed("a part has a transfer encoding");
  }
  const content = part.subarray(blank + 4);
  if (name === "file") {
    if (form.has(name)) throw malformed("it has more than one `file`");
    const fileName = disposition.get("filename*") || (disposition.get("filename") ?? "");
    form.set(name, { content, extension: extension(fileName, headers.get("content-type") ?? "") });
    return;
  }
  let value;
  try {
    value = new TextDecoder("utf-8", { fatal: true, ignoreBOM: true }).decode(content);
  } catch {
    throw malformed("a part other than `file` is not UTF-8 text");
  }
  if (table.has(`${name}[]`) || name.endsWith("[]")) {
    const list = `${name.replace(/\[]$/, "")}[]`;
    form.set(list, [...((form.get(list) ?? []) as Json[]), value]);
  } else {
    const typed = NOT_TEXT.includes(table.get(name)?.rule ?? "");
    const lower = typed ? value.toLowerCase() : "";
    form.set(name, SCALAR.test(lower) ? parse(lower) : value);
  }
}

function extension(fileName: string, contentType: string): string | undefined {
  const found = fileName.slice(fileName.lastIndexOf(".") + 1).toLowerCase();
  if (own(AUDIO_FORMATS, found)) return found;
  const type = parseHeader(contentType)[0].replaceAll("/x-", "/");
  return Object.entries(AUDIO_FORMATS).find(([, kind]) => kind === type)?.[0];
}

/** Writes a form in the same way for every app, and returns its content type and body. */
export function writeForm(form: Members): [string, Uint8Array] {
  const parts: [string, Uint8Array][] = [];
  for (const [name, value] of form) {
    const head = `Content-Disposition: form-data; name="${name}"`;
    if (name === "file") {
      const { content, extension } = value as Upload;
      const type = own(AUDIO_FORMATS, extension ?? "") ?? "application/octet-stream";
      const fileName = extension ? `audio.${extension}` : "audio";
      parts.push([`${head}; filename="${fileName}"\r\nContent-Type: ${type}`, content]);
    } else {
      for (const item of Array.isArray(value) ? value : [value]) {
        parts.push([head, utf8(typeof item === "string" ? item : write(item))]);
      }
    }
  }
  // Each HTTP library has a style of boundary. A digest is the same for all, and no content can
  // hold its own digest.
  const boundary = toHex(
    parts.reduce((sum, [, data]) => sum.update(data), sha256.create()).digest(),
  );
  const pieces = parts.flatMap(([head, content]) => [
    utf8(`--${boundary}\r\n${head}\r\n\r\n`),
    content,
    utf8("\r\n"),
  ]);
  const body = concat(...pieces, utf8(`--${boundary}--\r\n`));
  return [`multipart/form-data; boundary=${boundary}`, body];
}
