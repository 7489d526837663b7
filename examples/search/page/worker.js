// Loads the model, encodes the texts, and answers each query with the closest ones.
import { InferenceSession, Tensor } from './model/ferrule.mjs';
import { tokenizer } from './wordpiece.js';

const MOST_TOKENS = 128;
const SHOWN = 6;

const tell = (kind, facts) => postMessage({ kind, ...facts });
const fail = (error) => tell('failed', { message: error.message });
const megabytes = (bytes) => (bytes / 1e6).toFixed(0);
const dot = (a, b) => a.reduce((sum, x, n) => sum + x * b[n], 0);

async function download(name) {
  const response = await fetch(name);
  if (!response.ok) throw new Error(`cannot load '${name}': the server answered ${response.status}`);
  return response.text();
}

function onProgress({ loaded, total }) {
  tell('progress', { stage: `Downloading the model: ${megabytes(loaded)} of ${megabytes(total)} MB`, done: loaded, total });
}

function describe({ name, adapter, cpu, threads }) {
  if (name === 'webgpu') return `WebGPU, ${adapter}`;
  return `WebAssembly, ${cpu === 'simd' ? 'SIMD' : 'relaxed SIMD'}, ${threads} ${threads > 1 ? 'threads' : 'thread'}`;
}

async function start() {
  const [session, vocabulary, texts] = await Promise.all([
    InferenceSession.create('model', { onProgress }),
    download('vocab.txt'),
    download('texts.json').then(JSON.parse),
  ]);
  const tokenize = tokenizer(vocabulary, MOST_TOKENS);

  // The mean of the tokens' states, at length 1.
  async function encode(text) {
    const ids = tokenize(text);
    const rows = { input_ids: ids, attention_mask: ids.map(() => 1), token_type_ids: ids.map(() => 0) };
    const feeds = session.inputNames.map((name) => [name, new Tensor('int64', rows[name], [1, ids.length])]);
    const states = (await session.run(Object.fromEntries(feeds)))[session.outputNames[0]];
    const sum = new Float32Array(states.dims.at(-1));
    states.data.forEach((x, n) => (sum[n % sum.length] += x));
    const length = Math.hypot(...sum);
    return sum.map((x) => x / length);
  }

  const vectors = [];
  for (const text of texts) {
    tell('progress', { stage: `Reading the texts: ${vectors.length} of ${texts.length}`, done: vectors.length, total: texts.length });
    vectors.push(await encode(text));
  }

  async function search(query) {
    const begin = performance.now();
    const vector = query && (await encode(query));
    const scored = texts.map((text, n) => ({ text, score: query ? dot(vector, vectors[n]) : undefined }));
    if (query) scored.sort((a, b) => b.score - a.score);
    tell('found', { best: scored.slice(0, SHOWN), count: texts.length, milliseconds: performance.now() - begin });
  }

  onmessage = ({ data }) => search(data).catch(fail);
  tell('ready', { backend: describe(session.backend) });
}

start().catch(fail);
