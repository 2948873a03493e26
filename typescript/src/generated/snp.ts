// Written by `make typescript-rules` from the Python source. Do not edit.
export const MAX_CRL = 65536;
export const ARKS = {"9f056bee44377e29308cb5ffa895bdfb62d18881fa6bed8d6f075b0204089cb9": "Milan", "429a69c9422aa258ee4d8db5fcda9c6470ef15f8cd5a9cebd6cbc7d90b863831": "Genoa", "4f125410563a2ab9a50356f9243f6fe0b6f73de98603f53f90339c70e9d7ad08": "Turin"} as const;
export const CHIP_ID_OID = "1.3.6.1.4.1.3704.1.4";
export const TCB_OIDS = {boot_loader: "1.3.6.1.4.1.3704.1.3.1", tee: "1.3.6.1.4.1.3704.1.3.2", snp: "1.3.6.1.4.1.3704.1.3.3", microcode: "1.3.6.1.4.1.3704.1.3.8", fmc: "1.3.6.1.4.1.3704.1.3.9"} as const;
export const MIGRATION = 262144;
export const DEBUG = 524288;
export const PRODUCTS = ["Milan", "Genoa", "Turin"] as const;
export const SIZE = 1184;
export const SIGNED = 672;
export const VERSIONS = [2, 3, 4, 5] as const;
export const FIELDS = {version: [0, 4], guest_policy: [8, 8], family_id: [16, 16], image_id: [32, 16], vmpl: [48, 4], signature_algorithm: [52, 4], key_info: [72, 4], report_data: [80, 64], launch_digest: [144, 48], report_id: [320, 32], reported_tcb: [384, 8], cpu_family: [392, 1], cpu_model: [393, 1], chip_id: [416, 64], launch_tcb: [496, 8], launch_mitigations: [504, 8], current_mitigations: [512, 8], signature_r: [672, 72], signature_s: [744, 72]} as const;
export const TCB_LAYOUT = {Milan: {boot_loader: 0, tee: 1, snp: 6, microcode: 7}, Genoa: {boot_loader: 0, tee: 1, snp: 6, microcode: 7}, Turin: {fmc: 0, boot_loader: 1, tee: 2, snp: 3, microcode: 7}} as const;
export const PROCESSORS = {"25/0": "Milan", "25/1": "Genoa", "25/10": "Genoa", "26/0": "Turin", "26/1": "Turin"} as const;
