'use strict';

const { promisify } = require('node:util');
const { OPTIONS_BYTES, RUN_OPTIONS_BYTES, TensorList, folderOf, loadLibrary } = require('./library.js');
const { Tensor, nameOfType, typeNamed } = require('./tensor.js');

const ERROR_BYTES = 2048;
const MOST_RUNS_AT_ONCE = 64; // koffi refuses more than 256 calls that are under way.

class FerruleError extends Error {
  constructor(status, message) {
    super(message);
    this.name = 'FerruleError';
    this.status = status;
  }
}

let running = 0;
const waiting = [];

async function inTurn(work) {
  if (running < MOST_RUNS_AT_ONCE) running++;
  else await new Promise((resolve) => waiting.push(resolve));
  try {
    return await work();
  } finally {
    if (waiting.length) waiting.shift()();
    else running--;
  }
}

function metadataOf({ name, type, shape }) {
  const spelt = { float: 'float32', double: 'float64' }[type] ?? type;
  return { name, isTensor: true, type: spelt, shape: (shape ?? []).map((size) => size ?? '') };
}

function inputList(feeds) {
  const inputs = new TensorList(Object.keys(feeds));
  Object.entries(feeds).forEach(([name, tensor], n) => {
    if (!ArrayBuffer.isView(tensor?.data) || !Array.isArray(tensor.dims)) {
      throw new TypeError(`input '${name}' must be a Tensor`);
    }
    inputs.setType(n, typeNamed(tensor.type).code, tensor.dims);
    inputs.setData(n, tensor.data);
  });
  return inputs;
}

// As opposed to a run's options.
function isFetches(argument) {
  const isFetch = ([name, value]) => (value === null && name !== 'signal') || Array.isArray(value?.dims);
  return Array.isArray(argument) || Object.entries(argument).some(isFetch);
}

const forgotten = new FinalizationRegistry((close) => close());

class InferenceSession {
  #library;
  #model;
  #runs = new Set();

  static async create(source, options = {}) {
    const folder = folderOf(source);
    const library = await loadLibrary(folder);
    const threads = Math.max(options.intraOpNumThreads ?? 0, 0);
    const model = [null];
    const status = library.open(folder, { size: OPTIONS_BYTES, threads, cpu: options.cpu ?? null, code: null }, model);
    if (status) throw new FerruleError(status, library.lastError());
    return new InferenceSession(library, model[0]);
  }

  constructor(library, model) {
    this.#library = library;
    this.#model = model;
    this.inputMetadata = library.description.inputs.map(metadataOf);
    this.outputMetadata = library.description.outputs.map(metadataOf);
    this.inputNames = this.inputMetadata.map(({ name }) => name);
    this.outputNames = this.outputMetadata.map(({ name }) => name);
    forgotten.register(this, library.close.bind(null, model), this);
  }

  async run(feeds, ...rest) {
    if (this.#model === null) throw new Error('the session has been released');
    if (typeof feeds !== 'object' || !feeds || Array.isArray(feeds) || feeds instanceof Tensor || feeds instanceof Map) {
      throw new TypeError(`run takes an object with a Tensor for each input: { ${this.inputNames.join(', ')} }`);
    }
    const [fetches, options] = rest.length > 1 || isFetches(rest[0] ?? {}) ? rest : [null, ...rest];
    const listed = fetches ?? this.outputNames;
    const targets = Array.isArray(listed) ? Object.fromEntries(listed.map((name) => [name, null])) : listed;
    const run = this.#run(inputList(feeds), targets, options ?? {});
    this.#runs.add(run);
    try {
      return await run;
    } finally {
      this.#runs.delete(run);
    }
  }

  async #run(inputs, targets, { signal, terminate }) {
    signal?.throwIfAborted();
    const library = this.#library;
    const names = Object.keys(targets);
    const outputs = new TensorList(names);
    const operands = [this.#model, inputs.memory, inputs.length, outputs.memory, outputs.length];
    let status = library.measure(...operands);
    if (status) throw new FerruleError(status, library.lastError());
    const arrays = names.map((name, n) => {
      const { code, dims, bytes } = outputs.get(n);
      const { TypedArray } = typeNamed(nameOfType(code));
      if (targets[name] && targets[name].type !== nameOfType(code)) {
        throw new TypeError(`output '${name}' is ${nameOfType(code)}, but its tensor is ${targets[name].type}`);
      }
      const array = targets[name]?.data ?? (dims && new TypedArray(bytes / TypedArray.BYTES_PER_ELEMENT));
      if (array) outputs.setData(n, array);
      return array;
    });

    const stop = new BigInt64Array([terminate ? 1n : 0n]);
    const error = Buffer.alloc(ERROR_BYTES);
    const abort = () => Atomics.store(stop, 0, 1n);
    signal?.addEventListener('abort', abort);
    try {
      const options = { size: RUN_OPTIONS_BYTES, stop, error, error_size: ERROR_BYTES };
      status = await inTurn(() => promisify(library.run.async)(...operands, options));
    } finally {
      signal?.removeEventListener('abort', abort);
      inputs.held.length = 0; // Until here, this kept them alive.
    }
    if (status) signal?.throwIfAborted();
    if (status) throw new FerruleError(status, error.toString('utf8', 0, error.indexOf(0)));
    return Object.fromEntries(names.map((name, n) => [name, this.#result(outputs.get(n), arrays[n])]));
  }

  #result({ address, bytes, code, dims }, array) {
    const type = nameOfType(code);
    const count = dims.reduce((product, size) => product * size, 1);
    if (array) return new Tensor(type, array.length === count ? array : array.subarray(0, count), dims);
    try {
      return new Tensor(type, new (typeNamed(type).TypedArray)(this.#library.copyOut(address, bytes)), dims);
    } finally {
      this.#library.free(address);
    }
  }

  async release() {
    const model = this.#model;
    if (model === null) return;
    this.#model = null;
    forgotten.unregister(this);
    await Promise.allSettled(this.#runs);
    this.#library.close(model);
  }
}

module.exports = { FerruleError, InferenceSession, Tensor };
