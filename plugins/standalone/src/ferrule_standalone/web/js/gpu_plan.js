// Walks a module of gpu_program.py for one feed, and lists what the GPU must do. Nothing here needs a device.
import { FerruleError, STATUS, invalid, shapeText } from './errors.js';
import { TYPES, bytesOf, typeOfOnnx } from './tensor.js';

const RELATIONS = { '==': (x) => x === 0n, '!=': (x) => x !== 0n, '>=': (x) => x >= 0n };
const OPERATIONS = {
  min: (a, b) => (a < b ? a : b),
  max: (a, b) => (a < b ? b : a),
  floordiv: (a, b) => b && a / b - BigInt(a % b !== 0n && a < 0n !== b < 0n),
};

const quoted = (names) => names.map((name) => `'${name}'`).join(', ');

export function requireName(side, name, declared) {
  const names = declared.map((x) => x.name);
  if (!names.includes(name)) throw invalid(`the model has no ${side} named '${name}'. Its ${side}s are ${quoted(names)}.`);
  return names.indexOf(name);
}

// The tensors in the model's order, once they fit its declarations.
export function orderedInputs(feeds, declared) {
  for (const [name] of feeds) requireName('input', name, declared);
  const given = new Map(feeds);
  const missing = declared.map((x) => x.name).filter((name) => !given.has(name));
  if (missing.length) throw invalid(`the feed lacks ${quoted(missing)}. It has ${quoted([...given.keys()]) || 'nothing'}.`);
  return declared.map(({ name, type, shape }) => {
    const x = given.get(name);
    if (x.type !== typeOfOnnx(type)) throw invalid(`input '${name}' is ${x.type}, but the model expects tensor(${type}).`);
    const differs = (size, axis) => typeof size === 'number' && size !== x.dims[axis];
    if (shape?.length && (shape.length !== x.dims.length || shape.some(differs))) {
      throw invalid(`input '${name}' has the shape ${shapeText(x.dims)}, but the model expects ${shapeText(shape.map((size) => size ?? '?'))}.`);
    }
    return x;
  });
}

function positionOf(found, tensor) {
  let rest = tensor?.location === 'cpu' && tensor.dims.length ? tensor.data.findIndex((x) => x == found) : -1;
  if (rest < 0) return '';
  const position = [];
  for (const size of [...tensor.dims].reverse()) {
    position.unshift(rest % size);
    rest = Math.floor(rest / size);
  }
  return ` at ${shapeText(position)}`;
}

export class Plan {
  arena = new Map(); // The bytes that each buffer needs, by its name.
  fills = new Map(); // The content of each tensor of sizes.
  dispatches = [];
  #checks = []; // Of each launch.
  #values = [];
  #sizes;
  #inputs;

  constructor(sizes, inputs) {
    this.#sizes = sizes;
    this.#inputs = inputs;
  }

  // With the first variant that takes the inputs.
  static async of({ sizes, variants }, inputs, declared) {
    for (const { prologue, body, outputs } of variants) {
      const plan = new Plan(sizes, inputs);
      for (const { kind, content, input } of prologue) {
        if ((content || kind === 'read') && inputs[input].location !== 'cpu') {
          inputs[input] = { type: inputs[input].type, dims: inputs[input].dims, location: 'cpu', data: await inputs[input].getData() };
        }
      }
      if (![...prologue, ...body].every((statement) => plan[statement.kind](statement) !== false)) continue;
      plan.outputs = outputs.map(({ type, shape }) => ({ type: typeOfOnnx(type), dims: shape.map((size) => plan.#number(size)) }));
      return plan;
    }
    const shapes = inputs.map((x, n) => `'${declared[n].name}' ${shapeText(x.dims)}`).join(', ');
    throw new FerruleError(
      STATUS.notCompiled,
      `the model has no code for these inputs: ${shapes}. Axes of one name must be equal. If it can run on them, give them to \`ferrule compile\` as an --example.`,
    );
  }

  #size(number) {
    return (this.#values[number] ??= this.#evaluate(...this.#sizes[number]));
  }

  #number(size) {
    return Number(this.#size(size));
  }

  #evaluate(kind, ...parts) {
    if (kind !== 'sum') return OPERATIONS[kind](...parts.map((part) => this.#size(part)));
    return parts.reduce((sum, [factor, ...atoms]) => sum + atoms.reduce((term, atom) => term * this.#size(atom), BigInt(factor)), 0n);
  }

  #error({ status, parts }, findings) {
    const shown = (part) => (typeof part === 'string' ? part : typeof part === 'number' ? this.#size(part) : (findings[part.finding] ?? '?'));
    return new FerruleError(STATUS[status], parts.map(shown).join(''));
  }

  // From the words that a kernel has reported.
  failure([, launch, number, found, limit]) {
    const check = this.#checks[launch][number];
    return this.#error(check, { found, limit, where: positionOf(found, this.#inputs[check.input]) });
  }

  // The statements. One that returns false asks for another variant.

  bind({ input, shape, content }) {
    const { dims } = this.#inputs[input];
    const fits = (size, axis) => {
      if (this.#sizes[size][0] === 'symbol') this.#values[size] ??= BigInt(dims[axis]);
      return this.#number(size) === dims[axis];
    };
    if (shape.length !== dims.length || !shape.every(fits)) return false;
    return !content || String(bytesOf(this.#inputs[input].data)) === String(content);
  }

  read({ input, symbols }) {
    symbols.forEach((symbol, n) => (this.#values[symbol] = BigInt(this.#inputs[input].data[n])));
  }

  let({ symbol, size }) {
    this.#values[symbol] = this.#size(size);
  }

  check({ size, is, error }) {
    const holds = RELATIONS[is](this.#size(size));
    if (error && !holds) throw this.#error(error);
    return holds;
  }

  alloc({ buffer, size }) {
    this.arena.set(buffer, Math.max(this.arena.get(buffer) ?? 0, this.#number(size)));
  }

  fill({ buffer, sizes, type }) {
    const element = (size) => (type.endsWith('64') ? this.#size(size) : Number(BigInt.asIntN(32, this.#size(size))));
    this.fills.set(buffer, TYPES[type].TypedArray.from(sizes, element));
  }

  launch({ algorithms, checks }) {
    const { calls } = algorithms.find(({ needs }) => needs.every((size) => this.#size(size) >= 0n));
    for (const { shader, buffers, offsets, ...call } of calls) {
      const [groups, ...numbers] = [call.groups, ...call.numbers].map((size) => this.#number(size));
      if (groups <= 0) continue;
      const large = [groups, ...numbers].find((number) => Math.abs(number) >= 2 ** 31);
      if (large) throw new FerruleError(STATUS.outOfMemory, `a size is ${large}, but WebGPU's kernels count in 32 bits. Use a smaller batch.`);
      const words = [groups, ...offsets.map((size) => this.#number(size)), ...numbers, this.#checks.length];
      this.dispatches.push({ shader, buffers, groups, words });
    }
    this.#checks.push(checks);
  }
}
