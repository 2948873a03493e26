// Written by `make typescript-rules` from the Python source. Do not edit.
export const UNIT = 1000;
export const CEILING = 18000;
export const REFILL = 9000;
export const FIRST_PAUSE = 10;
export const LONGEST_PAUSE = 3600;
export const MEMORY = 86400;
export const FIRST_BACK_OFF = 10;
export const LONGEST_BACK_OFF = 320;
export const AHEAD = 8;
export const RESERVES = {declined: 6000, busy: 9000, next: 13500} as const;
