/** What the vendors' verifiers return. */

export interface TdxMeasurements {
  readonly platform: "tdx";
  readonly mrtd: string;
  readonly rtmr0: string;
  readonly rtmr1: string;
  readonly rtmr2: string;
  readonly rtmr3: string;
}

export interface SnpMeasurements {
  readonly platform: "snp";
  readonly launchDigest: string;
  readonly reportId: string; // Drawn at launch and kept for the guest's life. Twins differ in it.
}

/** What a verified quote says, on either platform. */
export interface Machine {
  readonly reportData: Uint8Array;
  readonly hardwareId: string; // Intel's PPID or AMD's chip id, from the vendor's certificate.
  readonly measurements: TdxMeasurements | SnpMeasurements;
  readonly expires: number; // When the first certificate, CRL or other collateral does.
  readonly summary: string;
}

export interface Gpus {
  readonly summary: string;
  readonly expires: number;
}
