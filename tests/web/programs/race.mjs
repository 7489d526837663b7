// Times one runtime for benchmarks/browser.py, in a page of its own.
import { load, read, worstError } from './tensors.mjs';

const LEAST_RUNS = 3;

async function timed(action) {
  const start = performance.now();
  await action();
  return performance.now() - start;
}

async function readAll(base, names) {
  return Object.fromEntries(await Promise.all(names.map(async (name) => [name, await read(`${base}/${name}`)])));
}

// Each returns the API, and a function that opens a session from bytes at hand.
const RUNTIMES = {
  async ferrule({ root, folder, files, threads }) {
    const api = await import(`${root}/${folder}/ferrule.mjs`);
    const bytes = await readAll(`${root}/${folder}`, files);
    return [api, () => api.InferenceSession.create(bytes, { intraOpNumThreads: threads })];
  },
  async onnxruntime({ root, folder, files, threads }) {
    const api = await import(`${root}/ort/ort.wasm.min.mjs`);
    api.env.logLevel = 'error';
    api.env.wasm.numThreads = threads;
    api.env.wasm.wasmBinary = await read(`${root}/ort/ort-wasm-simd-threaded.wasm`);
    api.env.wasm.wasmPaths = `${root}/ort/`;
    const { 'model.onnx': model, ...rest } = await readAll(`${root}/${folder}`, files);
    const externalData = Object.entries(rest).map(([path, data]) => ({ path, data }));
    return [api, () => api.InferenceSession.create(model, { externalData })];
  },
};

export async function measure(request) {
  const { root, runtime, cases, milliseconds } = request;
  const [{ Tensor }, open] = await RUNTIMES[runtime](request);
  const feeds = await Promise.all(cases.map(({ feed }) => load(root, feed, Tensor)));
  let session;
  const first = await timed(async () => (session = await open()).run(feeds[0]));
  const found = [];
  for (const [n, feed] of feeds.entries()) {
    const error = worstError(await session.run(feed), await load(root, cases[n].answers, Tensor));
    await new Promise((resolve) => setTimeout(resolve, 150)); // Workers start, and the engine optimizes hot functions.
    const times = [];
    const end = performance.now() + milliseconds;
    while (times.length < LEAST_RUNS || performance.now() < end) {
      const batch = times.length && times[0] < 1 ? 20 : 1; // The clock is coarse.
      times.push((await timed(async () => { for (let i = 0; i < batch; i++) await session.run(feed); })) / batch);
    }
    found.push({ error, median: times.sort((a, b) => a - b)[times.length >> 1] });
  }
  await session.release();
  return { first, cases: found };
}
