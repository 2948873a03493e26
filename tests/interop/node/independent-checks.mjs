// Checks 2 to 7 and 10 of docs/protocol.md, for independent.mjs. They test that page and protect
// nothing: no vendor's signature is verified, so any quote is believed.
import {
  createHash,
  createPublicKey,
  verify as verifySignature,
  X509Certificate,
} from "node:crypto";
import { KeyConfig } from "ohttp-ts";

export const join = (...parts) => Buffer.concat(parts.map((part) => Buffer.from(part)));
export const unhex = (text) => Buffer.from(text, "hex");
export const sha256 = (...parts) =>
  createHash("sha256")
    .update(join(...parts))
    .digest();
const sha384 = (...parts) =>
  createHash("sha384")
    .update(join(...parts))
    .digest();
// Bytes are base64 in JSON, and as they are in MessagePack.
const unbase64 = (text) => Buffer.from(text, "base64");
const zeros = (count) => Buffer.alloc(count);

export function demand(holds, message, check) {
  if (!holds) throw Object.assign(new Error(message), { check });
}

function checking(check, work) {
  try {
    return work();
  } catch (error) {
    throw Object.assign(error, { check });
  }
}

// Reading a quote.

// Both ids are an OCTET STRING that directly follows its OID.
function valueAfter(certificate, oid) {
  const der = new X509Certificate(certificate).raw;
  const at = der.indexOf(unhex(oid)) + oid.length / 2;
  return der.toString("hex", at + 2, at + 2 + der[at + 1]);
}

function read(quote) {
  const raw = unbase64(quote.raw);
  if (quote.platform === "snp") {
    return {
      reportData: raw.subarray(80, 144),
      measurements: [raw.toString("hex", 144, 192)],
      hardwareId: valueAfter(unbase64(quote.vcek), "06092b060104019c780104"),
    };
  }
  const body = raw.subarray(raw.readUInt16LE(0) === 5 ? 6 : 0);
  const [leaf] = raw.toString("latin1").match(/-----BEGIN[^]*?END CERTIFICATE-----/);
  return {
    reportData: body.subarray(568, 632),
    measurements: [184, 376, 424, 472, 520].map((at) => body.toString("hex", at, at + 48)),
    hardwareId: valueAfter(leaf, "060a2a864886f84d010d0101"),
  };
}

const event = (name, value) => sha384([1, 0, 0, 8], `:${name}:`, value);

function replays(measurements, image, values) {
  const rtmr3 = values.reduce((r, v) => sha384(r, v), zeros(48)).toString("hex");
  return `${measurements}` === `${[image.mrtd, image.rtmr0, image.rtmr1, image.rtmr2, rtmr3]}`;
}

const eventsIn = (boot) => JSON.parse(boot).map(([name, value]) => [name, unbase64(value)]);

function dstackMatches(measurements, image, compose, boot) {
  const events = eventsIn(boot);
  const values = events.map(([name, value]) => event(name, value));
  const named = values.some((value) => value.equals(event("compose-hash", unhex(compose))));
  return named && replays(measurements, image, values);
}

function requireSoundBoot(boot, { compose_sha256: compose, gpu }, images) {
  const sound = [
    ["system-preparing", ""],
    ["app-id", unhex(compose).subarray(0, 20)],
    ["compose-hash", unhex(compose)],
    ["gpu-policy-hash", sha256("{}")],
    ["instance-id", ""],
    ["boot-mr-done", ""],
    ["key-provider", '{"name":"none","id":""}'],
    ["storage-fs", "zfs"],
    ["storage-encrypted", "1"],
    ["system-ready", ""],
  ];
  const events = eventsIn(boot);
  const at = (wanted) => events.findIndex(([name]) => name === wanted);
  if (gpu) {
    demand(0 <= at("gpu-attestation") && at("gpu-attestation") < at("storage-fs"), "no GPU event");
    events.splice(at("gpu-attestation"), 1);
  }
  const [seen, wanted] = [events, sound].map((list) => join(...list.map((e) => event(...e))));
  demand(seen.equals(wanted), "not a sound boot");
  for (const { version } of images) {
    const recent = version.localeCompare("0.6.4", "en", { numeric: true }) >= 0;
    demand(/^\d+\.\d+\.\d+$/.test(version) && recent, "an old image");
  }
}

function tdxMatches(measurements, image, compose, appId) {
  const [composeHash, rootfs] = [compose, image.rootfs_data].map(unhex);
  const values = appId.length
    ? [event("app-id", appId), event("compose-hash", composeHash), event("os-image-hash", rootfs)]
    : [join(composeHash, zeros(16)), join(rootfs, zeros(16))];
  return replays(measurements, image, values);
}

function littleEndian(size, number) {
  return unhex(
    BigInt(number)
      .toString(16)
      .padStart(2 * size, "0"),
  ).reverse();
}

function hashesPage(image, compose) {
  const guid = (text) =>
    join(...text.split("-").map((g, i) => (i < 3 ? unhex(g).reverse() : unhex(g))));
  const entry = (id, hash) => join(guid(id), littleEndian(2, 50), hash);
  const words = ["console=ttyS0 loglevel=7", image.cmdline_extra, `docker_compose_hash=${compose}`];
  const line = [...words.filter(Boolean), `rootfs_hash=${image.rootfs_hash}`].join(" ");
  const table = join(
    guid("9438d606-4f22-4cc9-b479-a793d411fd21"),
    littleEndian(2, 168),
    entry("97d02dd8-bd20-4c94-aa78-e7714d36ab2a", sha256(line, [0])),
    entry("44baf731-3a2f-4bd7-9af1-41e29169781d", unhex(image.initrd_hash)),
    entry("4de79437-abd2-427f-b835-d5b172d2045b", unhex(image.kernel_hash)),
  );
  return Buffer.concat([zeros(image.sev_hashes_table_gpa % 4096), table], 4096);
}

function vmsaPage(eip) {
  const page = zeros(4096);
  const put = (at, size, value) => page.set(littleEndian(size, value), at);
  unhex("939B939393930082008B").forEach((attributes, index) => {
    put(16 * index + 2, 2, attributes);
    put(16 * index + 4, 4, 0xffff);
  });
  put(16, 2, 0xf000);
  put(24, 8, eip - (eip & 0xffff));
  put(0x178, 8, eip & 0xffff);
  const registers = `0D0:1000 148:40 158:10 160:400 168:FFFF0FF0 170:2 268:0007040600070406
    310:00800F12 3B0:1 3E8:1 408:1F80 410:037F`;
  for (const [, at, value] of registers.matchAll(/(\w+):(\w+)/g))
    put(parseInt(at, 16), 8, `0x${value}`);
  return page;
}

function snpMatches([launchDigest], image, compose) {
  let d = unhex(image.ovmf_hash);
  const add = (type, gpa, contents = zeros(48)) => {
    d = sha384(d, contents, littleEndian(2, 0x70), [type], zeros(5), littleEndian(8, gpa));
  };
  for (const { gpa, size, section_type: type } of image.ovmf_sections) {
    if (type === 2) add(5, gpa);
    else if (type === 3) add(6, gpa);
    else if (type === 16) add(1, gpa, sha384(hashesPage(image, compose)));
    else for (let address = gpa; address < gpa + size; address += 4096) add(3, address);
  }
  for (let vcpu = 0; vcpu < 64; vcpu++) {
    add(2, 0xfffffffff000, sha384(vmsaPage(vcpu ? image.sev_es_reset_eip : 0xfffffff0)));
    if (d.toString("hex") === launchDigest) return true;
  }
  return false;
}

// Merkle trees.

const split = (size) => 2 ** Math.ceil(Math.log2(size) - 1);

function rootFromPath(hash, index, size, path) {
  demand(index < size && (size === 1) === (path.length === 0), "the path does not fit");
  if (size === 1) return hash;
  const [k, sibling, below] = [split(size), path.at(-1), path.slice(0, -1)];
  return index < k
    ? sha256([1], rootFromPath(hash, index, k, below), sibling)
    : sha256([1], sibling, rootFromPath(hash, index - k, size - k, below));
}

// The root of `count` entries from `start`, out of a head's partial tiles.
function rootFromTiles(head, count, start = 0) {
  for (let level = 0; 256 ** level <= count; level++) {
    const c = Math.floor(head.size / 256 ** level);
    const index = start / count - (c - (c % 256));
    if (256 ** level !== count || index < 0) continue;
    const number = Math.floor(c / 256).toLocaleString("en", { minimumIntegerDigits: 3 });
    const groups = number.split(",").map((group) => group.padStart(3, "0"));
    const tile = unbase64(
      head.tiles[`tile/${level}/${groups.join("/").replace(/(\d+\/)/g, "x$1")}.p/${c % 256}`],
    );
    demand(tile.length === 32 * (c % 256), "a tile has the wrong length");
    return tile.subarray(32 * index, 32 * index + 32);
  }
  demand(count > 1, "that needs a full tile");
  const k = split(count);
  return sha256([1], rootFromTiles(head, k, start), rootFromTiles(head, count - k, start + k));
}

// The log.

function verifierKey(vkey) {
  const [, name, id, typed] = vkey.match(/^([^+]+)\+([0-9a-f]{8})\+(.+)$/);
  const x = unbase64(typed).toString("base64url", 1);
  return {
    name,
    id,
    key: createPublicKey({ key: { kty: "OKP", crv: "Ed25519", x }, format: "jwk" }),
  };
}

function headOf(log, { policy, max_age: maxAge = 3600 }, now) {
  const [header, body, signed] = unbase64(log.proof).toString().split("\n\n");
  const [format, indexLine, ...path] = header
    .split("\n")
    .filter((line) => !line.startsWith("extra "));
  const [origin, size, root] = body.split("\n");
  const head = { size: Number(size), root: unbase64(root), tiles: log.tiles };
  demand(format === "c2sp.org/tlog-proof@v1", "not a tlog-proof");

  const signatures = new Map();
  for (const line of signed.trimEnd().split("\n")) {
    const [, name, encoded] = line.split(" ");
    const by = `${name}+${unbase64(encoded).toString("hex", 0, 4)}`;
    demand(!signatures.has(by), "two lines by one key");
    signatures.set(by, unbase64(encoded).subarray(4));
  }
  const met = new Set();
  for (const [word, ...fields] of policy.split("\n").map((line) => line.trim().split(/\s+/))) {
    if (word === "log") {
      const { name, id, key } = verifierKey(fields[0]);
      const signature = signatures.get(`${name}+${id}`);
      const holds = signature && verifySignature(null, join(body, "\n"), key, signature);
      demand(holds && origin === name, "the log did not sign");
    } else if (word === "witness") {
      const { name, id, key } = verifierKey(fields[1]);
      const signature = signatures.get(`${name}+${id}`);
      if (!signature) continue;
      const t = Number(signature.readBigUInt64BE(0));
      const message = join(`cosignature/v1\ntime ${t}\n${body}\n`);
      demand(verifySignature(null, message, key, signature.subarray(8)), "a bad cosignature");
      if (t !== 0 && now - maxAge <= t && t <= now + 300) met.add(fields[0]);
    } else if (word === "group") {
      const [name, threshold, ...members] = fields;
      const needed = { any: 1, all: members.length }[threshold] ?? Number(threshold);
      if (members.filter((member) => met.has(member)).length >= needed) met.add(name);
    } else if (word === "quorum") {
      demand(met.has(fields[0]), "no recent quorum");
    }
  }

  const entry = unbase64(log.manifest);
  demand(indexLine === `index ${head.size - 1}`, "not the last entry");
  const included = rootFromPath(sha256([0], entry), head.size - 1, head.size, path.map(unbase64));
  demand(included.equals(head.root), "not in the log");
  demand(rootFromTiles(head, head.size).equals(head.root), "wrong tiles");
  const manifest = JSON.parse(entry);
  demand(manifest.version === 2, "another version of the manifest");
  const roster = log.roster && unbase64(log.roster);
  demand(!roster || sha256(roster).toString("hex") === manifest.roster, "another roster");
  return { ...head, manifest, nodes: roster && JSON.parse(roster).nodes };
}

function decidingManifest([stored, ...later]) {
  const revoked = new Set();
  const digests = (head) => head.manifest.releases.map((release) => release.compose_sha256);
  for (const head of later) {
    const [smaller, larger] = head.size > stored.size ? [stored, head] : [head, stored];
    demand(rootFromTiles(larger, smaller.size).equals(smaller.root), "the log has forked");
    for (const digest of digests(stored))
      if (!digests(larger).includes(digest)) revoked.add(digest);
    stored = larger;
  }
  const releases = stored.manifest.releases.filter(
    (release) => !revoked.has(release.compose_sha256),
  );
  return { ...stored.manifest, releases };
}

export function verify({ service, node, nonce, now, seen, evidence }) {
  const { reportData, measurements, hardwareId } = checking("hardware", () => read(evidence.quote));

  checking("freshness", () => {
    const { index, size, path } = evidence.nonce;
    const root = rootFromPath(sha256([0], nonce), index, size, path.map(unbase64));
    demand(root.equals(reportData.subarray(32)), "another nonce");
  });

  const [statement, key] = checking("key", () => {
    const bytes = unbase64(evidence.statement);
    demand(sha256("underseal statement v2", bytes).equals(reportData.subarray(0, 32)), "not bound");
    const parsed = JSON.parse(bytes);
    const keys = KeyConfig.parseMultiple(unbase64(parsed.keys));
    demand(keys.length, "no key");
    return [parsed, keys.find(({ kemId }) => kemId === 0x647a) ?? keys[0]];
  });
  demand(now < statement.expires, "the keys have expired", "freshness");

  const heads = checking("log", () =>
    [...seen, evidence.log].map((log) => headOf(log, service.log, now)),
  );
  const manifest = checking("consistency", () => decidingManifest(heads));

  const { platform } = evidence.quote;
  const boot = unbase64(evidence.boot);
  const matchers =
    platform === "tdx" ? { tdx: tdxMatches, "dstack-tdx": dstackMatches } : { snp: snpMatches };
  const matching = ({ images, compose_sha256: compose }) =>
    images.filter((image) => matchers[image.platform]?.(measurements, image, compose, boot));
  const [release] = manifest.releases
    .filter((r) => matching(r).length)
    .sort((a, b) => b.expires - a.expires);
  demand(release, "no release matches", "release");
  demand(now < release.expires, "the release has expired", "release");
  if (release.workload === "dstack") {
    checking("release", () => requireSoundBoot(boot, release, matching(release)));
  } else {
    for (const words of matching(release).map((image) => image.vm_type.split(/[-_]/))) {
      demand(words.includes("prod") && !words.includes("dev"), "not a production image", "release");
    }
    // This client trusts an operator only on simulated hardware.
    demand(!service.simulated?.untrusted?.includes("operator"), "needs the operator", "release");
  }

  const { nodes } = heads.find((h) => h.nodes && h.manifest.roster === manifest.roster) ?? {};
  const listed = nodes?.find((entry) => entry.name === node);
  demand(listed?.hardware_id === hardwareId, "not on the roster", "node");

  const offered = statement.models.map((name) =>
    release.models.find((model) => model.name === name),
  );
  demand(offered.every(Boolean), "a model that is not listed", "model");
  const models = offered.filter(({ name }) => !listed.models.length || listed.models.includes(name));
  demand(models.length, "no model", "model");
  return { hardwareId, release, models, key };
}
