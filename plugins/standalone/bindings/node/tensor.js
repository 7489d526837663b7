'use strict';

// By name: ONNX's code, and the array that holds such elements.
const TYPES = {
  float32: [1, Float32Array],
  uint8: [2, Uint8Array],
  int8: [3, Int8Array],
  uint16: [4, Uint16Array],
  int16: [5, Int16Array],
  int32: [6, Int32Array],
  int64: [7, BigInt64Array],
  bool: [9, Uint8Array],
  float16: [10, Uint16Array],
  float64: [11, Float64Array],
  uint32: [12, Uint32Array],
  uint64: [13, BigUint64Array],
  bfloat16: [16, Uint16Array],
};

function typeNamed(name) {
  if (!Object.hasOwn(TYPES, name)) {
    throw new TypeError(`a tensor's type is one of ${Object.keys(TYPES).join(', ')}, and not ${name}`);
  }
  const [code, TypedArray] = TYPES[name];
  return { code, TypedArray };
}

function nameOfType(code) {
  return Object.keys(TYPES).find((name) => TYPES[name][0] === code) ?? `ONNX's type ${code}`;
}

// The tag, unlike `instanceof`, also holds for an array from another realm, such as a test runner's.
function isArrayOf(data, TypedArray) {
  return ArrayBuffer.isView(data) && data[Symbol.toStringTag] === TypedArray.name;
}

function elementsOf(type, data) {
  const { TypedArray } = typeNamed(type);
  if (isArrayOf(data, TypedArray)) return data;
  if (type === 'float16' && data?.[Symbol.toStringTag] === 'Float16Array') {
    return new Uint16Array(data.buffer, data.byteOffset, data.length);
  }
  if (!Array.isArray(data) || type.endsWith('float16')) {
    throw new TypeError(`the data of a ${type} tensor must be a ${TypedArray.name}`);
  }
  return TypedArray.from(data, type.endsWith('int64') ? BigInt : Number);
}

class Tensor {
  constructor(type, data, dims) {
    if (typeof type !== 'string') {
      dims = data;
      data = type;
      type = Object.keys(TYPES).find((name) => isArrayOf(data, TYPES[name][1]));
    }
    this.type = type;
    this.data = elementsOf(type, data);
    this.dims = dims ?? [this.data.length];
    this.size = this.dims.reduce((count, size) => count * size, 1);
    if (!this.dims.every((size) => Number.isSafeInteger(size) && size >= 0) || this.size !== this.data.length) {
      throw new RangeError(`a tensor of shape [${this.dims.join(', ')}] cannot hold ${this.data.length} elements`);
    }
  }

  async getData() {
    return this.data;
  }

  reshape(dims) {
    return new Tensor(this.type, this.data, dims);
  }

  dispose() {}
}

module.exports = { Tensor, nameOfType, typeNamed };
