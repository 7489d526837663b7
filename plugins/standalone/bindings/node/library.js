'use strict';
// ferrule.h, for the library in a compiled folder.

const { createHash } = require('node:crypto');
const { readFile } = require('node:fs/promises');
const path = require('node:path');
const { fileURLToPath } = require('node:url');
const koffi = require('koffi');

const FORMAT = 1;
const MAX_RANK = 16;

// Where each field of a FerruleTensor lies, in bytes.
const FIELD = { name: 0, data: 8, bytes: 16, type: 24, rank: 28, shape: 32 };
const TENSOR_BYTES = FIELD.shape + 8 * MAX_RANK;

const Options = koffi.struct({ size: 'size_t', threads: 'size_t', cpu: 'const char *', code: 'void *' });
const RunOptions = koffi.struct({ size: 'size_t', stop: 'void *', error: 'void *', error_size: 'size_t' });

// An array of FerruleTensors. It keeps what they point to from being collected.
class TensorList {
  constructor(names) {
    this.length = names.length;
    this.memory = Buffer.alloc(TENSOR_BYTES * names.length + 1);
    this.held = [];
    names.forEach((name, n) => this.#point(n, FIELD.name, Buffer.from(`${name}\0`)));
  }

  #point(n, field, target) {
    this.held.push(target);
    this.memory.writeBigUInt64LE(koffi.address(target), n * TENSOR_BYTES + field);
  }

  setData(n, data) {
    // An empty array may have no address, which would ask the library to allocate.
    this.#point(n, FIELD.data, data.byteLength ? data : this.memory);
    this.memory.writeBigUInt64LE(BigInt(data.byteLength), n * TENSOR_BYTES + FIELD.bytes);
  }

  setType(n, code, dims) {
    const start = n * TENSOR_BYTES;
    this.memory.writeInt32LE(code, start + FIELD.type);
    this.memory.writeInt32LE(dims.length, start + FIELD.rank);
    dims.slice(0, MAX_RANK).forEach((size, axis) => {
      this.memory.writeBigInt64LE(BigInt(size), start + FIELD.shape + 8 * axis);
    });
  }

  // `dims` is null while they depend on data.
  get(n) {
    const start = n * TENSOR_BYTES;
    const rank = this.memory.readInt32LE(start + FIELD.rank);
    const size = (_, axis) => Number(this.memory.readBigInt64LE(start + FIELD.shape + 8 * axis));
    return {
      address: this.memory.readBigUInt64LE(start + FIELD.data),
      bytes: Number(this.memory.readBigUInt64LE(start + FIELD.bytes)),
      code: this.memory.readInt32LE(start + FIELD.type),
      dims: rank < 0 ? null : Array.from({ length: rank }, size),
    };
  }
}

// The system knows a loaded library by its path, so one that was compiled anew there needs another spelling.
const builds = new Map();

function spelling(file, digest) {
  const seen = builds.get(file) ?? builds.set(file, []).get(file);
  if (!seen.includes(digest)) seen.push(digest);
  return [path.dirname(file), ...Array(seen.indexOf(digest)).fill('.'), path.basename(file)].join(path.sep);
}

// Takes what onnxruntime-node's users pass too, to say what to pass instead.
function folderOf(source) {
  if (source instanceof URL) return fileURLToPath(source);
  if (typeof source === 'string' && !/\.(onnx|ort)$/i.test(source)) return source;
  throw new TypeError('InferenceSession.create takes a compiled folder, and no ONNX model. Make one with `ferrule compile MODEL --out DIR`.');
}

async function readDescription(folder) {
  try {
    return JSON.parse(await readFile(path.join(folder, 'ferrule.json'), 'utf8'));
  } catch (cause) {
    throw new Error(`'${folder}' is not a folder that \`ferrule compile\` wrote: ${cause.message}`, { cause });
  }
}

async function loadLibrary(folder) {
  const description = await readDescription(folder);
  if (description.format > FORMAT) throw new Error(`'${folder}' needs a later release of ferrule-node`);
  if (description.wasm) throw new Error(`'${folder}' holds WebAssembly. Import InferenceSession from the ferrule.mjs in it.`);
  if (description.static) throw new Error(`'${folder}' holds a static archive. Compile the model again, without --static.`);
  const file = path.resolve(folder, path.basename(description.library));
  // The system's loader crashes on a library that is cut short.
  if (createHash('sha256').update(await readFile(file)).digest('hex') !== description.library_sha256) {
    throw new Error(`'${file}' is not the library that ferrule.json describes. Copy the folder again.`);
  }
  let library;
  try {
    library = koffi.load(spelling(file, description.library_sha256));
  } catch (cause) {
    throw new Error(`cannot load '${file}', which was compiled for ${description.target}: ${cause.message}`, { cause });
  }
  const tensors = ['void *', 'size_t', 'void *', 'size_t'];
  return {
    description,
    open: library.func('ferrule_open', 'int32_t', ['const char *', koffi.pointer(Options), koffi.out('void **')]),
    close: library.func('ferrule_close', 'void', ['void *']),
    measure: library.func('ferrule_measure', 'int32_t', ['void *', ...tensors]),
    run: library.func('ferrule_run', 'int32_t', ['void *', ...tensors, koffi.pointer(RunOptions)]),
    free: library.func('ferrule_free', 'void', ['void *']),
    lastError: library.func('ferrule_last_error', 'const char *', []),
    copyOut: (address, bytes) => (bytes ? koffi.view(address, bytes).slice(0) : new ArrayBuffer(0)),
  };
}

module.exports = { OPTIONS_BYTES: koffi.sizeof(Options), RUN_OPTIONS_BYTES: koffi.sizeof(RunOptions), TensorList, folderOf, loadLibrary };
