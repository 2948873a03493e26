// Written by `make typescript-rules` from the Python source. Do not edit.
export const NONCE_SIZE = 32;
export const VERSION = 2;
export const PATH = "/challenge";
export const KEY_CONFIG = "000020b5fd66f16d3840b54289625cd566b8f565d6b8545a27476247794078b316e77a000c000100010001000200010003";
