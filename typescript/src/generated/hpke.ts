// Written by `make typescript-rules` from the Python source. Do not edit.
export const P256 = 16;
export const X25519 = 32;
export const XWING = 25722;
export const PUBLIC_KEY_SIZES = {16: 65, 32: 32, 25722: 1216} as const;
export const KDFS = [1, 2, 3] as const;
export const AEADS = [1, 2, 3] as const;
