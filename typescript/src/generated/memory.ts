// Written by `make typescript-rules` from the Python source. Do not edit.
export const PATH = "/v1/responses";
export const MAX_BYTES = 67108864;
export const ENTRY_BYTES = 512;
export const MAX_IDS = 4096;
export const ENDS = ["response.completed", "response.incomplete", "response.failed"] as const;
