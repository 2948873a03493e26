/** SCRT Labs' SecretVM. What a machine says of its boot is its app id, if it has one. */

import { concat, fromHex } from "../formats/bytes.ts";
import type { SnpImage, TdxImage } from "../generated/records.ts";
import { booted, extend, type Matcher, replay } from "./kind.ts";
import { launchDigests } from "./launch.ts";

export const secretvm: Matcher = (measured, { images, compose_sha256 }, appId) => {
  const matching = images.filter((image): image is TdxImage | SnpImage =>
    measured.platform === "tdx"
      ? image.platform === "tdx" &&
        booted(measured, image) &&
        rtmr3(image, compose_sha256, appId) === measured.rtmr3
      : image.platform === "snp" &&
        launchDigests(image, compose_sha256).includes(measured.launchDigest),
  );
  // Should a registry list one image as both kinds, it counts as a dev image.
  const dev = matching.find((image) => !isProduction(image.vm_type));
  const image = dev ?? matching[0];
  if (!image) return undefined;
  const size = image.platform === "tdx" ? ` ${image.template_name}` : "";
  const label = `${image.vm_type} ${image.artifacts_ver}${size}`;
  return {
    image: label,
    flaw: dev && `the VM runs a dev image (${label}), which admits SSH logins`,
  };
};

/** Kinds are spelled `prod`, `prod-gcp` and `gpu_prod`; an unknown one is not production. */
function isProduction(kind: string): boolean {
  const words = kind.split(/[-_]/);
  return words.includes("prod") && !words.includes("dev");
}

/** An app id selects dstack's scheme; without one the scheme is the plain one. */
function rtmr3(image: TdxImage, composeSha256: string, appId: Uint8Array): string {
  const [compose, rootfs] = [fromHex(composeSha256), fromHex(image.rootfs_data)];
  if (!appId.length)
    return extend([compose, rootfs].map((each) => concat(each, new Uint8Array(16))));
  return replay([
    { name: "app-id", payload: appId },
    { name: "compose-hash", payload: compose },
    { name: "os-image-hash", payload: rootfs },
  ]);
}
