import { p256, p384 } from "@noble/curves/nist.js";
import { afterEach, describe, expect, test, vi } from "vitest";

import { concat, utf8 } from "../../src/formats/bytes.ts";

afterEach(() => vi.restoreAllMocks());

describe.each(["OpenSSL", "JavaScript"])("ECDSA in %s", (engine) => {
  test.each([
    ["p256Der", p256, "der"],
    ["p384Der", p384, "der"],
    ["p384Compact", p384, "compact"],
  ] as const)("%s takes only what the key signed", async (name, curve, format) => {
    vi.resetModules(); // It remembers its verdicts.
    const verify = (await import("../../src/vendors/signatures.ts"))[name];
    const builtin = vi.spyOn(process, "getBuiltinModule");
    if (engine === "JavaScript") builtin.mockReturnValue(undefined);

    const [secret, message] = [new Uint8Array(curve.lengths.secretKey!).fill(1), utf8("quote")];
    const key = curve.getPublicKey(secret, false);
    const signature = curve.sign(message, secret, { format });
    const { r, s } = curve.Signature.fromBytes(signature, format);
    const high = new curve.Signature(r, curve.Point.Fn.neg(s)).toBytes(format);
    const changed = (bytes: Uint8Array) => bytes.map((b, at) => b ^ Number(at === 9));

    expect(verify(key, message, signature)).toBe(true);
    expect(verify(key, message, high)).toBe(true);
    expect(verify(curve.getPublicKey(secret, true), message, signature)).toBe(true);
    expect(verify(key, utf8("other"), signature)).toBe(false);
    expect(verify(key, message, changed(signature))).toBe(false);
    expect(verify(key, message, concat(signature, Uint8Array.of(0)))).toBe(false);
    expect(verify(changed(key), message, signature)).toBe(false);
    expect(verify(curve.getPublicKey(changed(secret), false), message, signature)).toBe(false);
    expect(builtin).toHaveBeenCalledWith("node:crypto");
  });
});
