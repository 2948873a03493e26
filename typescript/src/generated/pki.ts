// Written by `make typescript-rules` from the Python source. Do not edit.
export const MAX_CERTIFICATE = 16384;
