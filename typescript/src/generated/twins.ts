// Written by `make typescript-rules` from the Python source. Do not edit.
export const SLACK = 2.0;
export const DRIFT = 0.01;
export const MAX_DISAGREEMENT = 1.0;
