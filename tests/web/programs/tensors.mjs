// Reads what `save_tensors` of engines.py wrote, and holds results against it.

const ARRAYS = {
  float32: Float32Array, float64: Float64Array, float16: Uint16Array, bfloat16: Uint16Array,
  bool: Uint8Array, uint8: Uint8Array, int8: Int8Array,
  uint16: Uint16Array, int16: Int16Array, uint32: Uint32Array, int32: Int32Array, uint64: BigUint64Array, int64: BigInt64Array,
};

export async function read(url) {
  if (url.startsWith('file:')) return new Uint8Array(process.getBuiltinModule('fs').readFileSync(new URL(url)));
  return new Uint8Array(await (await fetch(url)).arrayBuffer());
}

export async function load(root, { file, tensors }, Tensor) {
  const bytes = await read(`${root}/${file}`);
  const make = ({ type, dims, start, end }) => new Tensor(type, new ARRAYS[type](bytes.slice(start, end).buffer), dims);
  return Object.fromEntries(tensors.map((x) => [x.name, make(x)]));
}

// For float32 and float64, the largest difference over the largest finite magnitude. Otherwise the share that differs.
function errorOf(got, expected) {
  if (got.type !== expected.type || String(got.dims) !== String(expected.dims)) return 1;
  const [a, b] = [got.data, expected.data];
  const isFloat = /^float(32|64)/.test(got.type);
  let [worst, scale, unequal] = [0, 1e-30, 0];
  for (let n = 0; n < b.length; n++) {
    if (isFloat && Number.isFinite(b[n])) scale = Math.max(scale, Math.abs(b[n]));
    if (a[n] === b[n] || Object.is(a[n], b[n])) continue;
    unequal++;
    if (isFloat) worst = Math.max(worst, Math.abs(a[n] - b[n]) || Infinity);
  }
  return isFloat ? Math.min(worst / scale, 1) : unequal / (b.length || 1);
}

export const worstError = (results, answers) => Math.max(...Object.keys(answers).map((name) => errorOf(results[name], answers[name])));

// The error on each case.
export async function compare({ root, folder, cases, options }) {
  const { InferenceSession, Tensor } = await import(`${root}/${folder}/ferrule.mjs`);
  const session = await InferenceSession.create(`${root}/${folder}`, options);
  const errors = [];
  for (const { feed, answers } of cases) {
    errors.push(worstError(await session.run(await load(root, feed, Tensor)), await load(root, answers, Tensor)));
  }
  await session.release();
  return { errors, backend: { ...session.backend, device: undefined } };
}
