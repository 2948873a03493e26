// Written by `make typescript-rules` from the Python source. Do not edit.
import type { Schema } from "../formats/schema.ts";

export interface Credit {
  readonly version: 1;
  readonly balance: number;
  readonly paused: boolean;
  readonly pause: number;
  readonly since: number;
}
export const Credit: Schema<Credit> = {is: "record", fields: {version: {is: "enum", values: [1]}, balance: {is: "int", min: 0, max: 18000}, paused: {is: "bool"}, pause: {is: "int", min: 0, max: 3600}, since: {is: "int"}}, defaults: {balance: 18000, paused: false, pause: 0, since: 0}};

export interface TokenKey {
  readonly spki: Uint8Array;
  readonly not_before: number;
  readonly serial: number;
}
export const TokenKey: Schema<TokenKey> = {is: "record", fields: {spki: {is: "bytes"}, not_before: {is: "int", min: 0, max: 253402300799}, serial: {is: "int", min: 0, max: 2147483647}}, defaults: {serial: 0}};

export interface TokenKeys {
  readonly challenge: Uint8Array;
  readonly keys: ReadonlyArray<TokenKey>;
}
export const TokenKeys: Schema<TokenKeys> = {is: "record", fields: {challenge: {is: "bytes"}, keys: {is: "list", item: TokenKey, min: 1, max: 2}}};

export interface Pending {
  readonly input: Uint8Array;
  readonly blind: Uint8Array;
  readonly request: Uint8Array;
}
export const Pending: Schema<Pending> = {is: "record", fields: {input: {is: "bytes"}, blind: {is: "bytes"}, request: {is: "bytes"}}};

export interface Resting {
  readonly tokens: Uint8Array;
  readonly until: number;
}
export const Resting: Schema<Resting> = {is: "record", fields: {tokens: {is: "bytes"}, until: {is: "int"}}};

export interface Purse {
  readonly key: TokenKey;
  readonly tokens: Uint8Array;
  readonly pending: ReadonlyArray<Pending>;
  readonly account: Uint8Array;
  readonly resting: ReadonlyArray<Resting>;
}
export const Purse: Schema<Purse> = {is: "record", fields: {key: TokenKey, tokens: {is: "bytes"}, pending: {is: "list", item: Pending}, account: {is: "bytes"}, resting: {is: "list", item: Resting}}, defaults: {tokens: "", pending: [], account: "", resting: []}};

export interface WalletContents {
  readonly version: 1 | 2;
  readonly keys: TokenKeys;
  readonly since: number;
  readonly purses: ReadonlyArray<Purse>;
  readonly wait: number;
  readonly emptied_until: number;
  readonly quota_ended: boolean;
}
export const WalletContents: Schema<WalletContents> = {is: "record", fields: {version: {is: "enum", values: [1, 2]}, keys: TokenKeys, since: {is: "int"}, purses: {is: "list", item: Purse}, wait: {is: "int"}, emptied_until: {is: "int"}, quota_ended: {is: "bool"}}, defaults: {wait: 0, emptied_until: 0, quota_ended: false}};

export interface LogTrust {
  readonly policy: string;
  readonly max_age: number;
  readonly own_witnesses: ReadonlyArray<string>;
}
export const LogTrust: Schema<LogTrust> = {is: "record", fields: {policy: {is: "str"}, max_age: {is: "int", min: 1, max: 604800}, own_witnesses: {is: "list", item: {is: "str"}}}, defaults: {max_age: 3600, own_witnesses: []}};

export interface SnpTcb {
  readonly boot_loader: number;
  readonly tee: number;
  readonly snp: number;
  readonly microcode: number;
  readonly fmc: number;
  readonly mitigations: number;
}
export const SnpTcb: Schema<SnpTcb> = {is: "record", fields: {boot_loader: {is: "int", min: 0, max: 255}, tee: {is: "int", min: 0, max: 255}, snp: {is: "int", min: 0, max: 255}, microcode: {is: "int", min: 0, max: 255}, fmc: {is: "int", min: 0, max: 255}, mitigations: {is: "int", min: 0, max: 9007199254740991}}, defaults: {fmc: 0, mitigations: 0}};

export interface Policy {
  readonly tdx_statuses: ReadonlyArray<"ConfigurationAndSWHardeningNeeded" | "ConfigurationNeeded" | "OutOfDate" | "OutOfDateConfigurationNeeded" | "SWHardeningNeeded" | "TDRelaunchAdvised" | "TDRelaunchAdvisedConfigurationNeeded" | "UpToDate">;
  readonly snp_floor: ReadonlyMap<"Genoa" | "Milan" | "Turin", SnpTcb>;
}
export const Policy: Schema<Policy> = {is: "record", fields: {tdx_statuses: {is: "list", item: {is: "enum", values: ["ConfigurationAndSWHardeningNeeded", "ConfigurationNeeded", "OutOfDate", "OutOfDateConfigurationNeeded", "SWHardeningNeeded", "TDRelaunchAdvised", "TDRelaunchAdvisedConfigurationNeeded", "UpToDate"]}}, snp_floor: {is: "map", key: {is: "enum", values: ["Genoa", "Milan", "Turin"]}, item: SnpTcb}}, defaults: {tdx_statuses: ["UpToDate"], snp_floor: {}}};

export interface SimulatedRoots {
  readonly intel: Uint8Array;
  readonly amd: string;
  readonly nvidia: Uint8Array;
  readonly untrusted: ReadonlyArray<"operator" | "publisher">;
}
export const SimulatedRoots: Schema<SimulatedRoots> = {is: "record", fields: {intel: {is: "bytes", min: 1}, amd: {is: "str", pattern: /^[0-9a-f]{64}$/}, nvidia: {is: "bytes", min: 1}, untrusted: {is: "list", item: {is: "enum", values: ["operator", "publisher"]}}}, defaults: {untrusted: []}};

export interface Service {
  readonly version: 1;
  readonly relay: string | ReadonlyArray<string>;
  readonly nodes: ReadonlyArray<string>;
  readonly log: LogTrust;
  readonly min_nodes: number;
  readonly hardware: Policy;
  readonly issuer: string | null;
  readonly simulated: SimulatedRoots | null;
}
export const Service: Schema<Service> = {is: "record", fields: {version: {is: "enum", values: [1]}, relay: {is: "union", of: [{is: "str"}, {is: "list", item: {is: "str"}, min: 1, max: 16}]}, nodes: {is: "list", item: {is: "str", pattern: /^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$/}, min: 1}, log: LogTrust, min_nodes: {is: "int", min: 1}, hardware: Policy, issuer: {is: "union", of: [{is: "str"}, {is: "null"}]}, simulated: {is: "union", of: [SimulatedRoots, {is: "null"}]}}, defaults: {min_nodes: 1, hardware: {tdx_statuses: ["UpToDate"], snp_floor: {}}, issuer: null, simulated: null}};

export interface TdxQuote {
  readonly platform: "tdx";
  readonly raw: Uint8Array;
  readonly collateral: string;
}
export const TdxQuote: Schema<TdxQuote> = {is: "record", fields: {platform: {is: "enum", values: ["tdx"]}, raw: {is: "bytes"}, collateral: {is: "str"}}, tag: "platform"};

export interface SnpQuote {
  readonly platform: "snp";
  readonly raw: Uint8Array;
  readonly vcek: Uint8Array;
  readonly ask: Uint8Array;
  readonly ark: Uint8Array;
  readonly crl: Uint8Array | null;
}
export const SnpQuote: Schema<SnpQuote> = {is: "record", fields: {platform: {is: "enum", values: ["snp"]}, raw: {is: "bytes"}, vcek: {is: "bytes"}, ask: {is: "bytes"}, ark: {is: "bytes"}, crl: {is: "union", of: [{is: "bytes"}, {is: "null"}]}}, tag: "platform"};

export interface LogEvidence {
  readonly manifest: Uint8Array;
  readonly proof: Uint8Array;
  readonly tiles: ReadonlyMap<string, Uint8Array>;
  readonly roster: Uint8Array | null;
}
export const LogEvidence: Schema<LogEvidence> = {is: "record", fields: {manifest: {is: "bytes"}, proof: {is: "bytes"}, tiles: {is: "map", key: {is: "str"}, item: {is: "bytes"}}, roster: {is: "union", of: [{is: "bytes"}, {is: "null"}]}}};

export interface GpuToken {
  readonly response: Uint8Array;
  readonly chains: ReadonlyMap<string, ReadonlyArray<Uint8Array>>;
}
export const GpuToken: Schema<GpuToken> = {is: "record", fields: {response: {is: "bytes"}, chains: {is: "map", key: {is: "str"}, item: {is: "list", item: {is: "bytes"}}}}};

export interface GpuEvidence {
  readonly boot_quote: TdxQuote | SnpQuote;
  readonly token: GpuToken;
}
export const GpuEvidence: Schema<GpuEvidence> = {is: "record", fields: {boot_quote: {is: "union", of: [TdxQuote, SnpQuote]}, token: GpuToken}};

export interface BackendEvidence {
  readonly boot_quote: TdxQuote | SnpQuote;
  readonly boot: Uint8Array;
  readonly token: GpuToken | null;
}
export const BackendEvidence: Schema<BackendEvidence> = {is: "record", fields: {boot_quote: {is: "union", of: [TdxQuote, SnpQuote]}, boot: {is: "bytes", max: 16384}, token: {is: "union", of: [GpuToken, {is: "null"}]}}};

export interface NonceProof {
  readonly index: number;
  readonly size: number;
  readonly path: ReadonlyArray<Uint8Array>;
}
export const NonceProof: Schema<NonceProof> = {is: "record", fields: {index: {is: "int", min: 0}, size: {is: "int", min: 1}, path: {is: "list", item: {is: "bytes"}, max: 32}}};

export interface Evidence {
  readonly version: 2;
  readonly statement: Uint8Array;
  readonly quote: TdxQuote | SnpQuote;
  readonly boot: Uint8Array;
  readonly log: LogEvidence;
  readonly gpu: GpuEvidence | null;
  readonly backends: ReadonlyMap<string, BackendEvidence>;
  readonly nonce: NonceProof;
}
export const Evidence: Schema<Evidence> = {is: "record", fields: {version: {is: "enum", values: [2]}, statement: {is: "bytes", max: 65536}, quote: {is: "union", of: [TdxQuote, SnpQuote]}, boot: {is: "bytes", max: 16384}, log: LogEvidence, gpu: {is: "union", of: [GpuEvidence, {is: "null"}]}, backends: {is: "map", key: {is: "str", pattern: /^[!-~]{1,200}$/}, item: BackendEvidence}, nonce: NonceProof}};

export interface Parcel {
  readonly parts: ReadonlyArray<Uint8Array>;
  readonly evidence: Evidence;
}
export const Parcel: Schema<Parcel> = {is: "record", fields: {parts: {is: "list", item: {is: "bytes"}, max: 1024}, evidence: Evidence}};

export type Quote = TdxQuote | SnpQuote;
export const Quote: Schema<Quote> = {is: "union", of: [TdxQuote, SnpQuote]};

export interface Statement {
  readonly version: 2;
  readonly keys: Uint8Array;
  readonly expires: number;
  readonly retiring: ReadonlyArray<string>;
  readonly models: ReadonlyArray<string>;
  readonly backends: ReadonlyMap<string, string>;
  readonly boot_quote: string | null;
  readonly run: Uint8Array;
  readonly age: number;
}
export const Statement: Schema<Statement> = {is: "record", fields: {version: {is: "enum", values: [2]}, keys: {is: "bytes"}, expires: {is: "int", min: 0, max: 253402300799}, retiring: {is: "list", item: {is: "str", pattern: /^[0-9a-f]{64}$/}}, models: {is: "list", item: {is: "str", pattern: /^[!-~]{1,200}$/}}, backends: {is: "map", key: {is: "str", pattern: /^[!-~]{1,200}$/}, item: {is: "str", pattern: /^[0-9a-f]{64}$/}}, boot_quote: {is: "union", of: [{is: "str", pattern: /^[0-9a-f]{64}$/}, {is: "null"}]}, run: {is: "bytes", min: 16, max: 16}, age: {is: "int", min: 0, max: 9007199254740991}}};

export interface TdxImage {
  readonly platform: "tdx";
  readonly template_name: string;
  readonly vm_type: string;
  readonly artifacts_ver: string;
  readonly mrtd: string;
  readonly rtmr0: string;
  readonly rtmr1: string;
  readonly rtmr2: string;
  readonly rootfs_data: string;
}
export const TdxImage: Schema<TdxImage> = {is: "record", fields: {platform: {is: "enum", values: ["tdx"]}, template_name: {is: "str", pattern: /^[!-~]{1,200}$/}, vm_type: {is: "str", pattern: /^[!-~]{1,200}$/}, artifacts_ver: {is: "str", pattern: /^[!-~]{1,200}$/}, mrtd: {is: "str", pattern: /^[0-9a-f]{96}$/}, rtmr0: {is: "str", pattern: /^[0-9a-f]{96}$/}, rtmr1: {is: "str", pattern: /^[0-9a-f]{96}$/}, rtmr2: {is: "str", pattern: /^[0-9a-f]{96}$/}, rootfs_data: {is: "str", pattern: /^[0-9a-f]{64}$/}}, tag: "platform"};

export interface OvmfSection {
  readonly gpa: number;
  readonly size: number;
  readonly section_type: 1 | 2 | 3 | 4 | 16;
}
export const OvmfSection: Schema<OvmfSection> = {is: "record", fields: {gpa: {is: "int", min: 0, max: 4503599627370495}, size: {is: "int", min: 0, max: 16777216}, section_type: {is: "enum", values: [1, 2, 3, 4, 16]}}};

export interface SnpImage {
  readonly platform: "snp";
  readonly vm_type: string;
  readonly artifacts_ver: string;
  readonly kernel_hash: string;
  readonly initrd_hash: string;
  readonly rootfs_hash: string;
  readonly ovmf_hash: string;
  readonly sev_hashes_table_gpa: number;
  readonly sev_es_reset_eip: number;
  readonly ovmf_sections: ReadonlyArray<OvmfSection>;
  readonly cmdline_extra: string;
}
export const SnpImage: Schema<SnpImage> = {is: "record", fields: {platform: {is: "enum", values: ["snp"]}, vm_type: {is: "str", pattern: /^[!-~]{1,200}$/}, artifacts_ver: {is: "str", pattern: /^[!-~]{1,200}$/}, kernel_hash: {is: "str", pattern: /^[0-9a-f]{64}$/}, initrd_hash: {is: "str", pattern: /^[0-9a-f]{64}$/}, rootfs_hash: {is: "str", pattern: /^[0-9a-f]{64}$/}, ovmf_hash: {is: "str", pattern: /^[0-9a-f]{96}$/}, sev_hashes_table_gpa: {is: "int", min: 0, max: 4503599627370495}, sev_es_reset_eip: {is: "int", min: 0, max: 4294967295}, ovmf_sections: {is: "list", item: OvmfSection, max: 32}, cmdline_extra: {is: "str"}}, tag: "platform", defaults: {cmdline_extra: ""}};

export interface DstackImage {
  readonly platform: "dstack-tdx";
  readonly version: string;
  readonly os_image_hash: string;
  readonly shape: string;
  readonly mrtd: string;
  readonly rtmr0: string;
  readonly rtmr1: string;
  readonly rtmr2: string;
}
export const DstackImage: Schema<DstackImage> = {is: "record", fields: {platform: {is: "enum", values: ["dstack-tdx"]}, version: {is: "str", pattern: /^[!-~]{1,200}$/}, os_image_hash: {is: "str", pattern: /^[0-9a-f]{64}$/}, shape: {is: "str", pattern: /^[!-~]{1,200}$/}, mrtd: {is: "str", pattern: /^[0-9a-f]{96}$/}, rtmr0: {is: "str", pattern: /^[0-9a-f]{96}$/}, rtmr1: {is: "str", pattern: /^[0-9a-f]{96}$/}, rtmr2: {is: "str", pattern: /^[0-9a-f]{96}$/}}, tag: "platform"};

export interface Backend {
  readonly compose_sha256: string;
  readonly images: ReadonlyArray<TdxImage | SnpImage>;
  readonly gpu: boolean;
  readonly pins_weights: boolean;
}
export const Backend: Schema<Backend> = {is: "record", fields: {compose_sha256: {is: "str", pattern: /^[0-9a-f]{64}$/}, images: {is: "list", item: {is: "union", of: [TdxImage, SnpImage]}, min: 1}, gpu: {is: "bool"}, pins_weights: {is: "bool"}}, defaults: {gpu: true, pins_weights: false}};

export interface Model {
  readonly name: string;
  readonly weights_sha256: string;
  readonly server: "llama.cpp" | "ollama" | "vllm";
  readonly shared_cache: boolean;
  readonly extra_fields: ReadonlyArray<string>;
  readonly backend: Backend | null;
  readonly tokens_per_second?: number;
  readonly context_length?: number;
  readonly max_output_tokens?: number;
  readonly abilities?: ReadonlyArray<string>;
}
export const Model: Schema<Model> = {is: "record", fields: {name: {is: "str", pattern: /^[!-~]{1,200}$/}, weights_sha256: {is: "str", pattern: /^[0-9a-f]{64}$/}, server: {is: "enum", values: ["llama.cpp", "ollama", "vllm"]}, shared_cache: {is: "bool"}, extra_fields: {is: "list", item: {is: "str", pattern: /^[!-~]{1,200}$/}}, backend: {is: "union", of: [Backend, {is: "null"}]}, tokens_per_second: {is: "int", min: 1, max: 3200}, context_length: {is: "int", min: 1, max: 2147483648}, max_output_tokens: {is: "int", min: 1, max: 2147483648}, abilities: {is: "list", item: {is: "str", pattern: /^[!-~]{1,200}$/}}}, defaults: {shared_cache: false, extra_fields: [], backend: null}, optional: ["tokens_per_second", "context_length", "max_output_tokens", "abilities"]};

export interface Release {
  readonly name: string;
  readonly compose_sha256: string;
  readonly images: ReadonlyArray<TdxImage | SnpImage | DstackImage>;
  readonly containers: ReadonlyArray<string>;
  readonly source_commit: string;
  readonly models: ReadonlyArray<Model>;
  readonly gpu: boolean;
  readonly expires: number;
  readonly workload: string;
}
export const Release: Schema<Release> = {is: "record", fields: {name: {is: "str", pattern: /^[!-~]{1,200}$/}, compose_sha256: {is: "str", pattern: /^[0-9a-f]{64}$/}, images: {is: "list", item: {is: "union", of: [TdxImage, SnpImage, DstackImage]}, min: 1}, containers: {is: "list", item: {is: "str"}}, source_commit: {is: "str"}, models: {is: "list", item: Model}, gpu: {is: "bool"}, expires: {is: "int", min: 0, max: 253402300799}, workload: {is: "str", pattern: /^[!-~]{1,200}$/}}, defaults: {workload: "secretvm"}};

export interface Entry {
  readonly version: 2;
  readonly releases: ReadonlyArray<Release>;
  readonly roster: string;
  readonly tokens: TokenKeys | null;
}
export const Entry: Schema<Entry> = {is: "record", fields: {version: {is: "enum", values: [2]}, releases: {is: "list", item: Release}, roster: {is: "str", pattern: /^[0-9a-f]{64}$/}, tokens: {is: "union", of: [TokenKeys, {is: "null"}]}}};

export interface Workload {
  readonly workload: string;
}
export const Workload: Schema<Workload> = {is: "record", fields: {workload: {is: "str", pattern: /^[!-~]{1,200}$/}}, defaults: {workload: "secretvm"}, open: true};

export interface Outline {
  readonly version: number;
  readonly releases: ReadonlyArray<Workload>;
}
export const Outline: Schema<Outline> = {is: "record", fields: {version: {is: "int"}, releases: {is: "list", item: Workload}}, defaults: {releases: []}, open: true};

export interface Node {
  readonly name: string;
  readonly hardware_id: string;
  readonly models: ReadonlyArray<string>;
  readonly backends: ReadonlyArray<string>;
}
export const Node: Schema<Node> = {is: "record", fields: {name: {is: "str", pattern: /^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$/}, hardware_id: {is: "str", pattern: /^(?:[0-9a-f]{16}|[0-9a-f]{32}|[0-9a-f]{128})$/}, models: {is: "list", item: {is: "str", pattern: /^[!-~]{1,200}$/}}, backends: {is: "list", item: {is: "str", pattern: /^(?:[0-9a-f]{16}|[0-9a-f]{32}|[0-9a-f]{128})$/}}}, defaults: {models: [], backends: []}};

export interface Roster {
  readonly version: 1;
  readonly nodes: ReadonlyArray<Node>;
}
export const Roster: Schema<Roster> = {is: "record", fields: {version: {is: "enum", values: [1]}, nodes: {is: "list", item: Node, max: 10000}}};

export interface Manifest {
  readonly version: 1 | 2;
  readonly releases: ReadonlyArray<Release>;
  readonly nodes: ReadonlyArray<Node>;
  readonly tokens: TokenKeys | null;
}
export const Manifest: Schema<Manifest> = {is: "record", fields: {version: {is: "enum", values: [1, 2]}, releases: {is: "list", item: Release}, nodes: {is: "list", item: Node}, tokens: {is: "union", of: [TokenKeys, {is: "null"}]}}, defaults: {releases: [], nodes: [], tokens: null}};

export interface Head {
  readonly size: number;
  readonly root: Uint8Array;
  readonly manifest: Manifest;
  readonly expires: number;
  readonly summary: string;
  readonly checkpoint: string;
  readonly edge: ReadonlyMap<string, Uint8Array>;
  readonly roster_sha256: string;
  readonly lacks_roster: boolean;
}
export const Head: Schema<Head> = {is: "record", fields: {size: {is: "int"}, root: {is: "bytes"}, manifest: Manifest, expires: {is: "int"}, summary: {is: "str"}, checkpoint: {is: "str"}, edge: {is: "map", key: {is: "str"}, item: {is: "bytes"}}, roster_sha256: {is: "str"}, lacks_roster: {is: "bool"}}, defaults: {roster_sha256: "", lacks_roster: false}, open: true};

export interface Remembered {
  readonly version: 1 | 2;
  readonly head: Head;
  readonly revoked: ReadonlyArray<string>;
  readonly tiles: ReadonlyMap<string, Uint8Array>;
}
export const Remembered: Schema<Remembered> = {is: "record", fields: {version: {is: "enum", values: [1, 2]}, head: Head, revoked: {is: "list", item: {is: "str"}}, tiles: {is: "map", key: {is: "str"}, item: {is: "bytes"}}}};

export interface Fork {
  readonly version: 1;
  readonly checkpoints: readonly [string, string];
  readonly tiles: ReadonlyMap<string, Uint8Array>;
}
export const Fork: Schema<Fork> = {is: "record", fields: {version: {is: "enum", values: [1]}, checkpoints: {is: "tuple", items: [{is: "str"}, {is: "str"}]}, tiles: {is: "map", key: {is: "str"}, item: {is: "bytes"}}}};

export interface Moment {
  readonly monotonic: number;
  readonly wall: number;
}
export const Moment: Schema<Moment> = {is: "record", fields: {monotonic: {is: "float"}, wall: {is: "float"}}, array: true};

export interface Attested {
  readonly statement: Uint8Array;
  readonly quote: Uint8Array;
}
export const Attested: Schema<Attested> = {is: "record", fields: {statement: {is: "bytes"}, quote: {is: "bytes"}}};

export interface Sighting {
  readonly run: Uint8Array;
  readonly age: number;
  readonly sent: Moment;
  readonly received: Moment;
  readonly names: number;
  readonly attested: Attested;
}
export const Sighting: Schema<Sighting> = {is: "record", fields: {run: {is: "bytes"}, age: {is: "float"}, sent: Moment, received: Moment, names: {is: "int"}, attested: Attested}};

export interface Twins {
  readonly version: 1;
  readonly hardware_id: string;
  readonly runs: number;
  readonly sightings: ReadonlyArray<Sighting>;
}
export const Twins: Schema<Twins> = {is: "record", fields: {version: {is: "enum", values: [1]}, hardware_id: {is: "str"}, runs: {is: "int"}, sightings: {is: "list", item: Sighting}}};

export interface DstackEvent {
  readonly name: string;
  readonly payload: Uint8Array;
}
export const DstackEvent: Schema<DstackEvent> = {is: "record", fields: {name: {is: "str"}, payload: {is: "bytes"}}, array: true};

export type DstackEvents = ReadonlyArray<DstackEvent>;
export const DstackEvents: Schema<DstackEvents> = {is: "list", item: DstackEvent, max: 64};

export interface NrasResponse {
  readonly overall: readonly ["JWT", string];
  readonly gpus: ReadonlyMap<string, string>;
}
export const NrasResponse: Schema<NrasResponse> = {is: "record", fields: {overall: {is: "tuple", items: [{is: "enum", values: ["JWT"]}, {is: "str"}]}, gpus: {is: "map", key: {is: "str"}, item: {is: "str"}, max: 64}}, array: true};

export interface NrasOverall {
  readonly iss: string;
  readonly sub: string;
  readonly nbf: number;
  readonly exp: number;
  readonly eat_nonce: string;
  readonly "x-nvidia-ver": string;
  readonly "x-nvidia-overall-att-result": boolean;
  readonly submods: ReadonlyMap<string, readonly ["DIGEST", readonly ["SHA-256", string]]>;
}
export const NrasOverall: Schema<NrasOverall> = {is: "record", fields: {iss: {is: "str"}, sub: {is: "str"}, nbf: {is: "int", min: 0, max: 253402300799}, exp: {is: "int", min: 0, max: 253402300799}, eat_nonce: {is: "str"}, "x-nvidia-ver": {is: "str"}, "x-nvidia-overall-att-result": {is: "bool"}, submods: {is: "map", key: {is: "str"}, item: {is: "tuple", items: [{is: "enum", values: ["DIGEST"]}, {is: "tuple", items: [{is: "enum", values: ["SHA-256"]}, {is: "str"}]}]}}}, open: true};

export interface NrasHeader {
  readonly kid: string;
}
export const NrasHeader: Schema<NrasHeader> = {is: "record", fields: {kid: {is: "str"}}, open: true};

export type NrasClaims = ReadonlyMap<string, unknown>;
export const NrasClaims: Schema<NrasClaims> = {is: "map", key: {is: "str"}, item: {is: "any"}};

export interface Collateral {
  readonly pck_crl_issuer_chain: string;
  readonly root_ca_crl: string;
  readonly pck_crl: string;
  readonly tcb_info_issuer_chain: string;
  readonly tcb_info: string;
  readonly tcb_info_signature: string;
  readonly qe_identity_issuer_chain: string;
  readonly qe_identity: string;
  readonly qe_identity_signature: string;
  readonly pck_certificate_chain: string | null;
}
export const Collateral: Schema<Collateral> = {is: "record", fields: {pck_crl_issuer_chain: {is: "str"}, root_ca_crl: {is: "str"}, pck_crl: {is: "str"}, tcb_info_issuer_chain: {is: "str"}, tcb_info: {is: "str"}, tcb_info_signature: {is: "str"}, qe_identity_issuer_chain: {is: "str"}, qe_identity: {is: "str"}, qe_identity_signature: {is: "str"}, pck_certificate_chain: {is: "union", of: [{is: "str"}, {is: "null"}]}}, defaults: {pck_certificate_chain: null}, open: true};
