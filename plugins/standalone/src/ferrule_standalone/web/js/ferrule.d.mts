/** The array that holds each type of element. A 16-bit float is held as its bits. */
export interface DataTypeMap {
  float32: Float32Array;
  float64: Float64Array;
  float16: Uint16Array;
  bfloat16: Uint16Array;
  int8: Int8Array;
  int16: Int16Array;
  int32: Int32Array;
  int64: BigInt64Array;
  uint8: Uint8Array;
  uint16: Uint16Array;
  uint32: Uint32Array;
  uint64: BigUint64Array;
  bool: Uint8Array;
}

export type TensorType = keyof DataTypeMap;

export type DataLocation = 'cpu' | 'gpu-buffer';

export class Tensor<T extends TensorType = TensorType> {
  /** A typed array is used as it is, and not copied. */
  constructor(type: T, data: DataTypeMap[T] | readonly (number | bigint | boolean)[], dims?: readonly number[]);
  constructor(data: DataTypeMap[T], dims?: readonly number[]);
  /** Over a `GPUBuffer` of the session's device, with the usage `STORAGE`. */
  static fromGpuBuffer<T extends TensorType = 'float32'>(
    buffer: { readonly size: number },
    options: { dataType?: T; dims: readonly number[]; download?(): Promise<DataTypeMap[T]>; dispose?(): void },
  ): Tensor<T>;
  readonly type: T;
  /** It throws while the tensor is only on the GPU. */
  readonly data: DataTypeMap[T];
  readonly dims: readonly number[];
  readonly size: number;
  readonly location: DataLocation | 'none';
  /** A `GPUBuffer`. */
  readonly gpuBuffer: any;
  getData(releaseData?: boolean): Promise<DataTypeMap[T]>;
  reshape(dims: readonly number[]): Tensor<T>;
  dispose(): void;
}

export interface Progress {
  readonly file: string;
  /** Bytes, of all the files that the session needs. */
  readonly loaded: number;
  readonly total: number;
}

export interface SessionOptions {
  onProgress?(progress: Progress): void;
  /** Stops the download. */
  signal?: AbortSignal;
  /** With the caller's. By default half of the cores, and 4 at most. A page that is not isolated has one. */
  intraOpNumThreads?: number;
  /** By default, the best one that runs. */
  cpu?: 'relaxed-simd' | 'simd';
  /** 'webgpu' and 'wasm', best first. By default, all that the folder was compiled for. */
  executionProviders?: readonly (string | { readonly name: string })[];
  /** Where WebGPU leaves all outputs, or each by its name. */
  preferredOutputLocation?: DataLocation | Readonly<Record<string, DataLocation>>;
  /** onnxruntime-web's other options are accepted and ignored. */
  [option: string]: unknown;
}

export interface RunOptions {
  /** These reject a run that has not begun. */
  signal?: AbortSignal;
  terminate?: boolean;
}

export type Backend =
  | { readonly name: 'wasm'; readonly cpu: string; readonly threads: number; /** Why WebGPU is not in use. */ readonly reason?: string }
  | { readonly name: 'webgpu'; readonly adapter: string; /** A `GPUDevice`. */ readonly device: any };

export interface ValueMetadata {
  readonly name: string;
  readonly isTensor: true;
  readonly type: TensorType;
  /** A free size is its name, or "". */
  readonly shape: readonly (number | string)[];
}

export type Feeds = Readonly<Record<string, Tensor>>;
/** The names of outputs, or for each name null or the tensor to write into. */
export type Fetches = readonly string[] | Readonly<Record<string, Tensor | null>>;

/** The URL or path of a compiled folder, or for each of its files' names the bytes or the location. */
export type Source = string | URL | Readonly<Record<string, string | URL | ArrayBuffer | ArrayBufferView>>;

export class InferenceSession {
  private constructor();
  static create(folder: Source, options?: SessionOptions): Promise<InferenceSession>;
  readonly backend: Backend;
  readonly inputNames: readonly string[];
  readonly outputNames: readonly string[];
  readonly inputMetadata: readonly ValueMetadata[];
  readonly outputMetadata: readonly ValueMetadata[];
  /** WebAssembly computes on the calling thread. Leave the feeds as they are until the promise settles. */
  run(feeds: Feeds, options?: RunOptions): Promise<Record<string, Tensor>>;
  run(feeds: Feeds, fetches: Fetches, options?: RunOptions): Promise<Record<string, Tensor>>;
  /** Waits for the runs that are under way. */
  release(): Promise<void>;
}

export class FerruleError extends Error {
  /** A `FerruleStatus` of ferrule.h. */
  readonly status: number;
}

export const env: { wasm: { numThreads?: number; [setting: string]: unknown }; [setting: string]: unknown };
