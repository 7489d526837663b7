import { FerruleError, STATUS, invalid, mebibytes } from './errors.js';
import { nodeModule } from './files.js';
import { TYPES, Tensor, bytesOf } from './tensor.js';

const MOST_PAGES = 65536;
const WEIGHTS_ALIGNMENT = 128;
const MOST_DEFAULT_THREADS = 4;
const MAX_RANK = 16;
// `FerruleTensor` of ferrule.h, with 32-bit pointers.
const FIELD = { name: 0, data: 4, bytes: 8, type: 12, rank: 16, shape: 24 };
const TENSOR_BYTES = FIELD.shape + 8 * MAX_RANK;

// Whether the engine takes a module of one function, which applies `instruction` to a vector.
function hasInstruction(...instruction) {
  const body = [0, 0x41, 0, 0xfd, 0x0f, ...instruction, 0x0b];
  const head = [0, 97, 115, 109, 1, 0, 0, 0, 1, 5, 1, 0x60, 0, 1, 0x7b, 3, 2, 1, 0];
  return globalThis.WebAssembly?.validate(Uint8Array.from([...head, 10, body.length + 2, 1, body.length, ...body]));
}

const RUNS = { simd: () => hasInstruction(), 'relaxed-simd': () => hasInstruction(0xfd, 0x81, 0x02) };

// These two are a worker's source too, so they use nothing else of this file.
function importsOf(memory, startThread) {
  const pow = (x, y) => (x === 1 || (x === -1 && Math.abs(y) === Infinity) ? 1 : Math.pow(x, y)); // As C has it.
  const maths = { cos: Math.cos, exp: Math.exp, fmod: (x, y) => x % y, log: Math.log, pow, sin: Math.sin, tanh: Math.tanh };
  const env = { memory, start_thread: startThread, entropy: () => Math.random() * 2 ** 32 };
  for (const name in maths) env[name] = env[name + 'f'] = maths[name];
  return { env };
}

function serve(message, imports) {
  const instance = new WebAssembly.Instance(message.module, imports(message.memory, () => {}));
  instance.exports.__stack_pointer.value = message.stack;
  instance.exports.ferrule_enter_thread(message.thread);
}

let workerUrl;

function startWorker(message) {
  const start = `(${serve})(message, ${importsOf})`;
  const threads = nodeModule('worker_threads');
  if (threads) {
    const source = `const message = process.getBuiltinModule('worker_threads').workerData; ${start}`;
    const worker = new threads.Worker(source, { eval: true, workerData: message });
    worker.on('error', () => {}); // The caller's thread does the share of one that cannot start.
    worker.unref();
    return worker;
  }
  workerUrl ??= URL.createObjectURL(new Blob([`onmessage = ({ data: message }) => ${start}`], { type: 'text/javascript' }));
  const worker = new Worker(workerUrl);
  worker.postMessage(message);
  return worker;
}

function threadCount(asked) {
  if (!nodeModule('worker_threads') && !(globalThis.crossOriginIsolated && globalThis.Worker)) return 1;
  const cores = nodeModule('os')?.availableParallelism() ?? navigator.hardwareConcurrency ?? 1;
  // Threads spin while they wait, so more of them than cores would only slow each other.
  return Math.min(cores, asked || Math.min(Math.ceil(cores / 2), MOST_DEFAULT_THREADS));
}

function chooseModule(modules, threads, cpu) {
  const found = modules.find((x) => x.threads === threads > 1 && (!cpu || x.cpu === cpu) && RUNS[x.cpu]());
  if (found) return found;
  const known = [...new Set(modules.map((x) => x.cpu))];
  if (cpu && !known.includes(cpu)) throw invalid(`the model has no code for the instruction set '${cpu}', but for ${known.join(', ')}`);
  throw new FerruleError(STATUS.unsupported, `this JavaScript engine lacks WebAssembly with ${cpu || known.at(-1)}. Update it.`);
}

// Shared memory reserves its maximum at once, which a phone may refuse.
function createMemory({ pages, threads }) {
  for (let maximum = MOST_PAGES; ; maximum /= 2) {
    try {
      return new WebAssembly.Memory({ initial: pages, maximum, shared: threads });
    } catch (cause) {
      if (maximum / 2 < pages) throw new FerruleError(STATUS.outOfMemory, 'the engine gives no more WebAssembly memory. Release another session.', { cause });
    }
  }
}

// A session that is dropped without `release` must not keep its threads, and with them its memory.
const abandoned = new FinalizationRegistry((workers) => workers.forEach((worker) => worker.terminate()));

export class WasmBackend {
  #memory;
  #exports;
  #model;
  #workers = [];

  static async open(folder, { modules, weights }, options) {
    const threads = threadCount(options.intraOpNumThreads);
    const entry = chooseModule(modules, threads, options.cpu);
    const backend = new WasmBackend();
    backend.info = { name: 'wasm', cpu: entry.cpu, threads };
    folder.expect(entry, weights);
    await backend.#instantiate(await folder.read(entry), entry);
    const room = backend.#allocate(weights.bytes + WEIGHTS_ALIGNMENT, "the model's weights");
    const start = Math.ceil(room / WEIGHTS_ALIGNMENT) * WEIGHTS_ALIGNMENT;
    await folder.stream(weights, (chunk, offset) => backend.#bytes(start + offset, chunk.length).set(chunk));
    backend.#model = backend.#exports.ferrule_open_memory(start, weights.bytes, threads);
    if (!backend.#model) throw backend.#lastError(STATUS.badWeights);
    abandoned.register(backend, backend.#workers);
    return backend;
  }

  async #instantiate(code, entry) {
    const module = await WebAssembly.compile(code).catch((cause) => {
      throw new FerruleError(STATUS.fail, `cannot compile '${entry.file}': ${cause.message}`, { cause });
    });
    const memory = (this.#memory = createMemory(entry));
    const workers = this.#workers;
    const startThread = (thread, stack) => {
      try {
        workers.push(startWorker({ module, memory, thread, stack }));
      } catch {
        // Where a page's policy forbids workers, the caller's thread does their share.
      }
    };
    this.#exports = (await WebAssembly.instantiate(module, importsOf(memory, startThread))).exports;
  }

  // Memory that grows gets a new buffer, so no view is kept.
  #bytes(address, length) {
    return new Uint8Array(this.#memory.buffer, address, length);
  }

  #allocate(bytes, subject) {
    const address = bytes < 2 ** 32 ? this.#exports.malloc(bytes) >>> 0 : 0;
    if (address) return address;
    throw new FerruleError(
      STATUS.outOfMemory,
      `there is no room for ${subject} (${mebibytes(bytes)}) in WebAssembly's 32-bit memory, which holds 4 GiB at most, and less on some devices. Use a smaller model or batch.`,
    );
  }

  #lastError(status) {
    const text = this.#bytes(this.#exports.ferrule_last_error() >>> 0);
    return new FerruleError(status, new TextDecoder().decode(text.slice(0, text.indexOf(0))));
  }

  // `feeds` are pairs of a name and a tensor.
  async run(feeds, outputNames) {
    for (const [name, { dims }] of feeds) {
      if (dims.length > MAX_RANK) throw invalid(`input '${name}' has rank ${dims.length}; the limit is ${MAX_RANK}`);
    }
    const contents = [];
    for (const [, tensor] of feeds) contents.push(tensor.location === 'gpu-buffer' ? await tensor.getData() : tensor.data);
    const { ferrule_run, ferrule_free, free } = this.#exports;
    const held = [];
    const place = (bytes, subject) => {
      held.push(this.#allocate(bytes.length, subject));
      this.#bytes(held.at(-1), bytes.length).set(bytes);
      return held.at(-1);
    };
    try {
      const names = [...feeds.map(([name]) => name), ...outputNames];
      const list = new DataView(new ArrayBuffer(names.length * TENSOR_BYTES));
      const encoder = new TextEncoder();
      names.forEach((name, n) => list.setUint32(n * TENSOR_BYTES + FIELD.name, place(encoder.encode(name + '\0'), 'a name'), true));
      feeds.forEach(([name, { type, dims }], n) => {
        const at = n * TENSOR_BYTES;
        list.setUint32(at + FIELD.data, place(bytesOf(contents[n]), `input '${name}'`), true);
        list.setUint32(at + FIELD.bytes, contents[n].byteLength, true);
        list.setInt32(at + FIELD.type, TYPES[type].code, true);
        list.setInt32(at + FIELD.rank, dims.length, true);
        dims.forEach((size, axis) => list.setBigInt64(at + FIELD.shape + 8 * axis, BigInt(size), true));
      });
      const inputs = place(bytesOf(list), 'the list of tensors');
      const outputs = inputs + feeds.length * TENSOR_BYTES;
      const status = ferrule_run(this.#model, inputs, feeds.length, outputs, outputNames.length, 0);
      if (status) throw this.#lastError(status);
      const results = outputNames.map((_, n) => new DataView(this.#memory.buffer, outputs + n * TENSOR_BYTES, TENSOR_BYTES));
      try {
        return results.map((result) => this.#copyOut(result));
      } finally {
        for (const result of results) ferrule_free(result.getUint32(FIELD.data, true));
      }
    } finally {
      for (const address of held) free(address);
    }
  }

  #copyOut(result) {
    const code = result.getInt32(FIELD.type, true);
    const type = Object.keys(TYPES).find((name) => TYPES[name].code === code);
    if (!type) throw new FerruleError(STATUS.unsupported, `an output has ONNX's type ${code}, which JavaScript has no array for. Cast it in the model.`);
    const size = (_, axis) => Number(result.getBigInt64(FIELD.shape + 8 * axis, true));
    const dims = Array.from({ length: result.getInt32(FIELD.rank, true) }, size);
    const { buffer } = this.#bytes(result.getUint32(FIELD.data, true), result.getUint32(FIELD.bytes, true)).slice();
    return new Tensor(type, new TYPES[type].TypedArray(buffer), dims);
  }

  async release() {
    await Promise.all(this.#workers.splice(0).map((worker) => worker.terminate()));
  }
}
