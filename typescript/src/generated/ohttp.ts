// Written by `make typescript-rules` from the Python source. Do not edit.
export const REQUEST = "message/ohttp-req";
export const RESPONSE = "message/ohttp-res";
export const CHUNKED_REQUEST = "message/ohttp-chunked-req";
export const CHUNKED_RESPONSE = "message/ohttp-chunked-res";
export const PROBLEM = "application/problem+json";
export const KEY_PROBLEM = "https://iana.org/assignments/http-problem-types#ohttp-key";
export const MAX_CHUNK = 16384;
export const TAG_SIZE = 16;
export const MAX_HEAD = 65536;
