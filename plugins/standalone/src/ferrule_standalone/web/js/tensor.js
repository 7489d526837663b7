import { shapeText } from './errors.js';

// By name: ONNX's code, and the array that holds such elements.
export const TYPES = {
  float32: { code: 1, TypedArray: Float32Array },
  uint8: { code: 2, TypedArray: Uint8Array },
  int8: { code: 3, TypedArray: Int8Array },
  uint16: { code: 4, TypedArray: Uint16Array },
  int16: { code: 5, TypedArray: Int16Array },
  int32: { code: 6, TypedArray: Int32Array },
  int64: { code: 7, TypedArray: BigInt64Array },
  bool: { code: 9, TypedArray: Uint8Array },
  float16: { code: 10, TypedArray: Uint16Array },
  float64: { code: 11, TypedArray: Float64Array },
  uint32: { code: 12, TypedArray: Uint32Array },
  uint64: { code: 13, TypedArray: BigUint64Array },
  bfloat16: { code: 16, TypedArray: Uint16Array },
};

export const typeOfOnnx = (name) => ({ float: 'float32', double: 'float64' })[name] ?? name;

export const elementCount = (dims) => dims.reduce((count, size) => count * size, 1);

export const byteCount = ({ type, dims }) => elementCount(dims) * TYPES[type].TypedArray.BYTES_PER_ELEMENT;

export const bytesOf = (array) => new Uint8Array(array.buffer, array.byteOffset, array.byteLength);

// The tag, unlike `instanceof`, also holds for an array from another realm, such as a frame's.
const tagOf = (data) => data?.[Symbol.toStringTag]?.replace('Clamped', '');

function checkType(type) {
  if (!Object.hasOwn(TYPES, type)) throw new TypeError(`a tensor's type is one of ${Object.keys(TYPES).join(', ')}, and not ${type}`);
}

function checkDims(dims) {
  if (!Array.isArray(dims) || !dims.every((size) => Number.isSafeInteger(size) && size >= 0)) {
    throw new TypeError(`a tensor's dims are an array of whole numbers, and not ${Array.isArray(dims) ? shapeText(dims) : dims}`);
  }
  return Object.freeze([...dims]);
}

function elementsOf(type, data) {
  checkType(type);
  const { TypedArray } = TYPES[type];
  if (tagOf(data) === TypedArray.name) return data;
  if (type === 'float16' && tagOf(data) === 'Float16Array') return new Uint16Array(data.buffer, data.byteOffset, data.length);
  if (!Array.isArray(data) || type.endsWith('float16')) throw new TypeError(`the data of a ${type} tensor must be a ${TypedArray.name}`);
  if (data.some((x) => typeof x === 'object')) throw new TypeError("a tensor's data must be a flat array of numbers. Give its shape as dims.");
  return TypedArray.from(data, type.endsWith('int64') ? BigInt : Number);
}

const ON_GPU = Symbol();

export class Tensor {
  #data;
  #gpu; // { buffer, download, dispose }

  constructor(type, data, dims, gpu) {
    if (typeof type !== 'string') {
      [data, dims] = [type, data];
      const isFlags = Array.isArray(data) && typeof data[0] === 'boolean';
      type = isFlags ? 'bool' : Object.keys(TYPES).find((name) => tagOf(data) === TYPES[name].TypedArray.name);
    }
    if (data === ON_GPU) this.#gpu = gpu;
    else this.#data = elementsOf(type, data);
    this.type = type;
    this.dims = checkDims(dims ?? [this.#data?.length]);
    this.size = elementCount(this.dims);
    if (this.#data && this.size !== this.#data.length) {
      throw new RangeError(`a tensor of shape ${shapeText(this.dims)} cannot hold ${this.#data.length} elements`);
    }
  }

  static fromGpuBuffer(buffer, { dataType = 'float32', dims, download, dispose }) {
    checkType(dataType);
    const tensor = new Tensor(dataType, ON_GPU, dims, { buffer, download, dispose });
    if (buffer.size < byteCount(tensor)) throw new RangeError(`a ${dataType} tensor of shape ${shapeText(dims)} does not fit ${buffer.size} bytes`);
    return tensor;
  }

  get location() {
    return this.#gpu ? 'gpu-buffer' : this.#data ? 'cpu' : 'none';
  }

  get data() {
    if (!this.#data) throw new Error(this.#gpu ? 'the tensor is on the GPU. Use `await tensor.getData()`.' : 'the tensor has been disposed');
    return this.#data;
  }

  get gpuBuffer() {
    if (!this.#gpu) throw new Error('the tensor is not on the GPU');
    return this.#gpu.buffer;
  }

  async getData(releaseData = false) {
    if (!this.#gpu) return this.data;
    if (!this.#gpu.download) throw new Error('the tensor is on the GPU, and was made without a `download` function');
    const data = await this.#gpu.download();
    if (releaseData) this.dispose();
    return (this.#data = data);
  }

  reshape(dims) {
    return new Tensor(this.type, this.data, dims);
  }

  dispose() {
    this.#gpu?.dispose?.();
    this.#gpu = undefined;
    this.#data = undefined;
  }
}
