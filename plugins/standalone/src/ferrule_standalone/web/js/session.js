import { FerruleError, STATUS, invalid, shapeText } from './errors.js';
import { Folder } from './files.js';
import { GpuBackend } from './gpu.js';
import { TYPES, Tensor, typeOfOnnx } from './tensor.js';
import { WasmBackend } from './wasm.js';

// Of onnxruntime-web's settings, only `wasm.numThreads` has a meaning here.
export const env = { wasm: {}, webgpu: {} };

const metadataOf = ({ name, type, shape }) => ({ name, isTensor: true, type: typeOfOnnx(type), shape: (shape ?? []).map((size) => size ?? '') });

// Also takes a tensor of onnxruntime-web, or one that came through `postMessage` as a plain object.
function checkedFeed([name, value]) {
  if (name.includes('\0')) throw invalid(`the model has no input named ${JSON.stringify(name)}`);
  if (!Object.hasOwn(TYPES, value?.type) || !value.dims) throw invalid(`input '${name}' must be a Tensor of numbers: new Tensor(type, data, dims)`);
  if (value.location === 'gpu-buffer') return [name, value];
  try {
    return [name, new Tensor(value.type, value.data, value.dims)];
  } catch (cause) {
    throw invalid(`input '${name}': ${cause.message}`);
  }
}

function fill(target, result, name) {
  if (target.type !== result.type || String(target.dims) !== String(result.dims)) {
    throw invalid(`output '${name}' is ${result.type}${shapeText(result.dims)}, but its tensor is ${target.type}${shapeText(target.dims)}`);
  }
  target.data.set(result.data);
  return target;
}

async function openBackend(folder, description, options) {
  const asked = options.executionProviders?.map((entry) => entry.name ?? entry);
  const order = (asked ?? (description.webgpu ? ['webgpu', 'wasm'] : ['wasm'])).filter((name) => ['webgpu', 'wasm', 'cpu'].includes(name));
  if (!order.length) throw invalid(`executionProviders must hold 'webgpu' or 'wasm', but is ${JSON.stringify(asked)}`);
  let reason;
  if (order[0] === 'webgpu') {
    try {
      return await GpuBackend.open(folder, description, options);
    } catch (error) {
      // A file that does not load is no reason to run slowly in silence.
      const isOfFiles = [STATUS.noSuchFile, STATUS.badWeights].includes(error.status);
      if (order.length === 1 || isOfFiles || options.signal?.aborted) throw error;
      reason = error.message;
    }
  }
  const backend = await WasmBackend.open(folder, description.wasm, options);
  if (reason) backend.info.reason = reason;
  return backend;
}

export class InferenceSession {
  #backend;
  #latest = Promise.resolve(); // Runs take turns.

  constructor(backend, { inputs, outputs }) {
    this.#backend = backend;
    this.backend = Object.freeze(backend.info);
    this.inputMetadata = inputs.map(metadataOf);
    this.outputMetadata = outputs.map(metadataOf);
    this.inputNames = Object.freeze(inputs.map(({ name }) => name));
    this.outputNames = Object.freeze(outputs.map(({ name }) => name));
  }

  static async create(source, options = {}) {
    const intraOpNumThreads = options.intraOpNumThreads ?? env.wasm.numThreads ?? 0;
    if (!Number.isInteger(intraOpNumThreads) || intraOpNumThreads < 0) {
      throw invalid(`the number of threads must be a whole number, and not ${intraOpNumThreads}`);
    }
    const folder = new Folder(source, options);
    const description = await folder.description();
    return new InferenceSession(await openBackend(folder, description, { ...options, intraOpNumThreads }), description);
  }

  async run(feeds, fetches, options) {
    const backend = this.#backend;
    if (!backend) throw new FerruleError(STATUS.fail, 'the session has been released');
    if (typeof feeds !== 'object' || !feeds || Array.isArray(feeds) || feeds instanceof Tensor || feeds instanceof Map) {
      throw invalid(`run takes an object with a Tensor for each input: { ${this.inputNames.join(', ')} }`);
    }
    const inputs = Object.entries(feeds).map(checkedFeed);
    const isList = Array.isArray(fetches);
    const isTargets = !isList && Object.values(fetches ?? {}).some((x) => x === null || x?.dims);
    const { terminate, signal } = (isList || isTargets ? options : (fetches ?? options)) ?? {};
    const names = isList ? fetches.map(String) : isTargets ? Object.keys(fetches) : this.outputNames;
    const turn = this.#latest.then(() => {
      signal?.throwIfAborted();
      if (terminate) throw new FerruleError(STATUS.stopped, 'the run was stopped, because its option `terminate` is set');
      return backend.run(inputs, names, isTargets ? names.filter((name) => fetches[name]) : []);
    });
    this.#latest = turn.then(() => {}, () => {});
    const results = await turn;
    return Object.fromEntries(names.map((name, n) => [name, isTargets && fetches[name] ? fill(fetches[name], results[n], name) : results[n]]));
  }

  async release() {
    const backend = this.#backend;
    this.#backend = undefined;
    await this.#latest;
    await backend?.release();
  }
}

export { FerruleError, Tensor };
