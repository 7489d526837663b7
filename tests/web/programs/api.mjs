// Uses ferrule.mjs as an application would, on the encoder of small_models.py. Python judges what comes back.
import { read } from './tensors.mjs';

const messageOf = (action) => Promise.resolve().then(action).then(() => 'no error', (error) => error.message);

async function messagesOf(actions) {
  const messages = {};
  for (const [name, action] of Object.entries(actions)) messages[name] = await messageOf(action);
  return messages;
}

function tokens(Tensor, ids, dims = [1, ids.length]) {
  const row = (numbers) => new Tensor('int64', numbers, dims);
  return { input_ids: row(ids), attention_mask: row(ids.map(() => 1)), token_type_ids: row(ids.map(() => 0)) };
}

export async function wrongFeeds({ root, folder, options }) {
  const { InferenceSession, Tensor } = await import(`${root}/${folder}/ferrule.mjs`);
  const session = await InferenceSession.create(`${root}/${folder}`, options);
  const good = tokens(Tensor, [5, 6, 7]);
  const before = String((await session.run(good)).states.data);
  const disposed = new Tensor('int64', [1, 1, 1], [1, 3]);
  disposed.dispose();
  const messages = await messagesOf({
    missing: () => session.run({ input_ids: good.input_ids }),
    unknown: () => session.run({ ...good, input_idz: good.input_ids }),
    type: () => session.run({ ...good, input_ids: new Tensor('float32', [1, 2, 3], [1, 3]) }),
    rank: () => session.run(tokens(Tensor, [5, 6, 7], [3])),
    index: () => session.run(tokens(Tensor, [5, 2 ** 32 + 6, 7])),
    unequal: () => session.run({ ...good, token_type_ids: new Tensor('int64', [0, 0], [1, 2]) }),
    array: () => session.run({ ...good, input_ids: [5, 6, 7] }),
    disposed: () => session.run({ ...good, attention_mask: disposed }),
    list: () => session.run([good.input_ids]),
    output: () => session.run(good, ['statez']),
    terminate: () => session.run(good, { terminate: true }),
    nested: () => new Tensor('float32', [[1], [2]]),
    count: () => new Tensor('float32', [1, 2], [3]),
  });
  const target = new Tensor(new Float32Array(3 * 48), [1, 3, 48]);
  const [again, filled] = await Promise.all([session.run(good), session.run(good, { states: target })]);
  const goesOn = [again.states, target].every((x) => String(x.data) === before) && filled.states === target;
  await session.release();
  return { ...messages, goesOn, released: await messageOf(() => session.run(good)) };
}

export async function tooLarge({ root }) {
  const { InferenceSession, Tensor } = await import(`${root}/outer/ferrule.mjs`);
  const session = await InferenceSession.create(`${root}/outer`);
  const run = async (length) => (await session.run({ x: new Tensor(new Float32Array(length).fill(3), [length, 1]) })).y;
  const message = await messageOf(() => run(40_000));
  // These take 6 GB in all, so they pass only if memory is used again.
  for (let n = 0; n < 1500; n++) await run(900 + ((n * 37) % 200));
  return { message, after: [...(await run(2)).data] };
}

export async function loading({ root }) {
  const { InferenceSession, Tensor } = await import(`${root}/encoder/ferrule.mjs`);
  const json = await read(`${root}/encoder/ferrule.json`);
  const description = JSON.parse(new TextDecoder().decode(json));
  const files = { 'ferrule.json': json };
  for (const { file } of [...description.wasm.modules, description.wasm.weights]) files[file] = await read(`${root}/encoder/${file}`);
  const weights = files['model.weights'];
  const open = (changes) => InferenceSession.create({ ...files, ...changes });
  const describedAs = (changes) => open({ 'ferrule.json': new TextEncoder().encode(JSON.stringify({ ...description, ...changes })) });
  const stop = new AbortController();
  const messages = await messagesOf({
    nowhere: () => InferenceSession.create(`${root}/nowhere`),
    onnx: () => InferenceSession.create('model.onnx'),
    lost: () => open({ 'model.weights': `${root}/lost.weights` }),
    short: () => open({ 'model.weights': weights.subarray(0, 1000) }),
    other: () => open({ 'model.weights': weights.map((x, n) => (n === 20 ? ~x : x)) }),
    html: () => open({ 'ferrule.json': new TextEncoder().encode('<!doctype html>') }),
    format: () => describedAs({ format: 2 }),
    huge: () => describedAs({ wasm: { ...description.wasm, weights: { file: 'model.weights', bytes: 2 ** 32 - 1000 } } }),
    aborted: () => InferenceSession.create(`${root}/encoder`, { signal: stop.signal, onProgress: () => stop.abort(new Error('enough')) }),
  });
  const progress = [];
  const session = await InferenceSession.create(new URL(`${root}/encoder/`), { onProgress: (x) => progress.push([x.loaded, x.total]) });
  const { kept } = await (await open({})).run(tokens(Tensor, [1, 2]), ['kept']);
  return { ...messages, progress, inputs: session.inputMetadata, kept: [...kept.data].map(Number) };
}

// Each run's output is the next one's input, and never leaves the GPU.
export async function staying({ root }) {
  const { InferenceSession, Tensor } = await import(`${root}/double/ferrule.mjs`);
  const open = (options) => InferenceSession.create(`${root}/double`, options);
  const options = { executionProviders: ['webgpu'], preferredOutputLocation: { y: 'gpu-buffer' } };
  const sessions = [await open(options), await open(options)];
  let x = new Tensor('float32', [1, 2, 3]);
  let flags;
  for (let turn = 0; turn < 4; turn++) {
    const results = await sessions[turn % 2].run({ x });
    x.dispose();
    ({ y: x, flags } = results);
  }
  const messages = await messagesOf({ data: () => x.data });
  const onCpu = (await (await open({ executionProviders: ['wasm'] })).run({ x })).y.data;
  const found = { ...messages, location: x.location, y: [...(await x.getData())], flags: [...flags.data], onCpu: [...onCpu] };
  const { device } = sessions[0].backend;
  device.destroy();
  await device.lost;
  const feed = { x: new Tensor('float32', [1]) };
  const lost = await messageOf(() => sessions[0].run(feed));
  return { ...found, lost, afterLoss: [...(await (await (await open(options)).run(feed)).y.getData(true))] };
}

// A worker that got no task would leave the answers right, so count the ones that run without an error.
export async function workers({ root }) {
  const started = [];
  const errors = [];
  globalThis.Worker = class extends Worker {
    constructor(...rest) {
      super(...rest);
      started.push(this);
      this.onerror = (event) => errors.push(event.message);
    }
  };
  const { InferenceSession, Tensor } = await import(`${root}/encoder/ferrule.mjs`);
  const feed = tokens(Tensor, Array.from({ length: 400 }, (_, n) => n));
  const open = (intraOpNumThreads) => InferenceSession.create(`${root}/encoder`, { intraOpNumThreads });
  const expected = (await (await open(1)).run(feed)).states.data;
  const session = await open(2);
  let worst = 0;
  for (let turn = 0; turn < 60; turn++) {
    (await session.run(feed)).states.data.forEach((x, n) => (worst = Math.max(worst, Math.abs(x - expected[n]))));
    await new Promise((resolve) => setTimeout(resolve, 5));
  }
  await session.release();
  return { threads: session.backend.threads, started: started.length, errors, worst };
}
