// Written by `make typescript-rules` from the Python source. Do not edit.
export const CLOCK_SKEW = 300;
export const LONGEST_MAX_AGE = 86400;
export const PUBLIC = ["witness.glasklar.is+90ad80e6+BLIQbbkGXsl/JeCcGIOSFnUabibY7YtB5IWlY9PRSYU2", "witness.mullvad.net+0e35d04d+BBXW0BQVQyR7dLqzwQdjctnIlPYZw3bWSymqMSzAD2Gt", "tillitis.se/tillitis-witness-1+9246694a+BAdr6MnufqYJFvDfNgjJRddzAILss3dJ2tLJ7TOf6ncM"] as const;
export const MAX_SIZE = 262144;
export const MAX_SIGNATURES = 100;
export const KEY_ID_SIZE = 4;
export const MAX_PATH = 63;
export const WIDTH = 256;
export const PUBLIC_SIZE = {1: 32, 4: 32, 6: 1312} as const;
export const KeyType = {ED25519: 1, ED25519_COSIGNATURE: 4, MLDSA44_COSIGNATURE: 6} as const;
export const PROOF_HEADER = "c2sp.org/tlog-proof@v1\n";
