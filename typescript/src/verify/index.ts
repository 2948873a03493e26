/** The ten checks that a node must pass before a prompt is sealed to it. */

export { inflate } from "../formats/inflate.ts";
export { CHALLENGE_KEY, type KeyConfig } from "../formats/keyconfig.ts";
export { MissingPart, type Parts, unpack } from "../formats/parcel.ts";
export { requireCurrent } from "./dates.ts";
export { Forked, keepRoster, MissingTiles, observe } from "./history.ts";
export { helpedBy, verifyLog, withRoster } from "./log.ts";
export {
  admit,
  type Appraisal,
  appraise,
  askForRoster,
  type Passed,
  VerifiedNode,
} from "./node.ts";
export { parseService, relaysOf } from "./service.ts";
export { type Reliance, type Trust, trustOf, type TrustOptions } from "./trust.ts";
export { findTwins, sightingOf } from "./twins.ts";
export { logKey } from "./witnesses.ts";
