import { FerruleError, STATUS, invalid } from './errors.js';
import { bytesOf } from './tensor.js';

const DESCRIPTION = 'ferrule.json';
const FORMAT = 1;
const READ_BYTES = 1 << 22;

// Undefined in a browser. A bundler sees no import here to resolve.
export const nodeModule = (name) => globalThis.process?.getBuiltinModule?.(name);

const isLocation = (source) => typeof source === 'string' || source instanceof URL;

// In Node: the path that a location names, unless it is on a server.
function pathOf(location) {
  if (!nodeModule('fs') || /^(https?|blob|data):/i.test(location)) return undefined;
  return /^file:/i.test(location) ? nodeModule('url').fileURLToPath(location) : String(location);
}

async function* chunksAt(location, request) {
  const path = pathOf(location);
  if (path !== undefined) return yield* nodeModule('fs').createReadStream(path, { highWaterMark: READ_BYTES, signal: request.signal });
  const response = await fetch(location, request);
  if (!response.ok) throw new Error(`the server answered ${response.status} ${response.statusText}`.trim());
  const reader = response.body.getReader();
  try {
    for (let part; !(part = await reader.read()).done; ) yield part.value;
  } finally {
    reader.cancel().catch(() => {});
  }
}

// A compiled folder: at a URL or a path, or as an object that gives each file's bytes or location by its name.
export class Folder {
  #source;
  #options;
  #loaded = 0;
  #total = 0;

  constructor(source, options) {
    const isModel = isLocation(source) ? /\.(onnx|ort)$/i.test(source) : source?.byteLength !== undefined;
    if (isModel || !source) {
      throw invalid('InferenceSession.create takes a compiled folder, and no ONNX model. Make one with `ferrule compile MODEL --out DIR --target wasm32`.');
    }
    this.#source = source;
    this.#options = options;
  }

  #locate({ file, version }) {
    if (!isLocation(this.#source)) {
      if (!this.#source[file]) throw new FerruleError(STATUS.noSuchFile, `the files that were given lack '${file}'`);
      return this.#source[file];
    }
    const path = pathOf(this.#source);
    if (path !== undefined) return nodeModule('path').join(path.replace(/ferrule\.json$/, ''), file);
    const url = new URL(this.#source, globalThis.document?.baseURI ?? globalThis.location?.href);
    url.pathname = url.pathname.replace(/\/(ferrule\.json)?$/, '') + '/' + file;
    if (version) url.search += `${url.search && '&'}v=${version}`;
    return url;
  }

  async *#chunks(entry) {
    const place = this.#locate(entry);
    if (!isLocation(place)) return yield ArrayBuffer.isView(place) ? bytesOf(place) : new Uint8Array(place);
    const { signal } = this.#options;
    try {
      yield* chunksAt(place, { signal, cache: entry.version ? 'default' : 'no-cache' });
    } catch (cause) {
      signal?.throwIfAborted();
      throw new FerruleError(STATUS.noSuchFile, `cannot load '${place}': ${cause.message}`, { cause });
    }
  }

  async description() {
    const decoder = new TextDecoder();
    let text = '';
    for await (const chunk of this.#chunks({ file: DESCRIPTION })) text += decoder.decode(chunk, { stream: true });
    let found;
    try {
      found = JSON.parse(text);
    } catch {
      throw invalid(`'${DESCRIPTION}' is not JSON, but starts with ${JSON.stringify(text.slice(0, 20))}. Check the folder's path.`);
    }
    if (found?.format !== FORMAT) throw invalid(`'${DESCRIPTION}' has the format ${found?.format}. Use the ferrule.mjs that was written with it.`);
    if (!found.wasm) throw invalid(`the folder was compiled for ${found.target}. Compile the model with --target wasm32.`);
    return found;
  }

  // Progress is counted over these.
  expect(...entries) {
    this.#loaded = 0;
    this.#total = entries.reduce((total, entry) => total + entry.bytes, 0);
  }

  // Calls `write(chunk, offset)` as the file arrives.
  async stream(entry, write) {
    let offset = 0;
    const damaged = (found) => new FerruleError(STATUS.badWeights, `'${entry.file}' has ${found} bytes, but should have ${entry.bytes}. Copy the whole folder again.`);
    for await (const chunk of this.#chunks(entry)) {
      this.#options.signal?.throwIfAborted();
      if (offset + chunk.length > entry.bytes) throw damaged(`more than ${entry.bytes}`);
      write(chunk, offset);
      offset += chunk.length;
      this.#loaded += chunk.length;
      this.#options.onProgress?.({ file: entry.file, loaded: this.#loaded, total: this.#total });
    }
    if (offset < entry.bytes) throw damaged(offset);
  }

  async read(entry) {
    const bytes = new Uint8Array(entry.bytes);
    await this.stream(entry, (chunk, offset) => bytes.set(chunk, offset));
    return bytes;
  }
}
