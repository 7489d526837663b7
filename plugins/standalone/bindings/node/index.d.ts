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

export class Tensor<T extends TensorType = TensorType> {
  /** A typed array is used as it is, and not copied. */
  constructor(type: T, data: DataTypeMap[T] | readonly (number | bigint | boolean)[], dims?: readonly number[]);
  constructor(data: DataTypeMap[T], dims?: readonly number[]);
  readonly type: T;
  readonly data: DataTypeMap[T];
  readonly dims: readonly number[];
  readonly size: number;
  getData(): Promise<DataTypeMap[T]>;
  reshape(dims: readonly number[]): Tensor<T>;
  dispose(): void;
}

export interface SessionOptions {
  /** With the thread that runs the model. By default, one for each physical core. */
  intraOpNumThreads?: number;
  /** An instruction set that `ferrule.json` lists. By default, the best one that runs. */
  cpu?: string;
}

export interface RunOptions {
  /** Stops the run before its next kernel, and rejects it with the signal's reason. */
  signal?: AbortSignal;
  terminate?: boolean;
}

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

export class InferenceSession {
  private constructor();
  /** `folder` is one that `ferrule compile` wrote. */
  static create(folder: string | URL, options?: SessionOptions): Promise<InferenceSession>;
  readonly inputNames: readonly string[];
  readonly outputNames: readonly string[];
  readonly inputMetadata: readonly ValueMetadata[];
  readonly outputMetadata: readonly ValueMetadata[];
  /** It computes on another thread. Leave the feeds' data as it is until the promise settles. */
  run(feeds: Feeds, options?: RunOptions): Promise<Record<string, Tensor>>;
  run(feeds: Feeds, fetches: Fetches, options?: RunOptions): Promise<Record<string, Tensor>>;
  /** Waits for the runs that are under way. */
  release(): Promise<void>;
}

export class FerruleError extends Error {
  /** A `FerruleStatus` of ferrule.h. */
  readonly status: number;
}
