// Written by `make typescript-rules` from the Python source. Do not edit.
export const MAX_QUOTE = 32768;
export const MAX_COLLATERAL = 1048576;
