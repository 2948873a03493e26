/** What ohttp-ts imports in the bundle. Only its methods for `Request` objects use these. */

export class BHttpDecoder {}
export class BHttpEncoder {}
export {
  MessageLimitExceededError,
  MetadataLimitExceededError,
  padme,
  padmeWithFloor,
} from "bhttp-ts";
