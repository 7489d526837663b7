import { FerruleError, STATUS, mebibytes } from './errors.js';
import { Plan, orderedInputs, requireName } from './gpu_plan.js';
import { TYPES, Tensor, byteCount, bytesOf } from './tensor.js';

const LARGEST_BUFFER = 2 ** 31 - 2 ** 16; // Shaders hold an offset in bytes in an i32.
const RAISED_LIMITS = ['maxBufferSize', 'maxStorageBufferBindingSize', 'maxStorageBuffersPerShaderStage'];
const STATUS_BYTES = 40;
const IDENTITY_START = 16; // In the file of weights.

const padded = (bytes, unit = 4) => Math.ceil(bytes / unit) * unit;
const unsupported = (message) => new FerruleError(STATUS.unsupported, message);

let sharedDevice; // All sessions have one device, so that tensors can pass between them.

async function openGpu(takesSoftware) {
  const adapter = await globalThis.navigator?.gpu?.requestAdapter({ powerPreference: 'high-performance' });
  if (!adapter) throw unsupported('there is no WebGPU adapter here');
  const { vendor, architecture, isFallbackAdapter = adapter.isFallbackAdapter } = adapter.info ?? {};
  if (isFallbackAdapter && !takesSoftware) throw unsupported('the only WebGPU adapter is a software one');
  const requiredLimits = Object.fromEntries(RAISED_LIMITS.map((name) => [name, adapter.limits[name]]));
  if (!sharedDevice) {
    sharedDevice = adapter.requestDevice({ requiredLimits });
    sharedDevice.then((device) => device.lost).catch(() => {}).then(() => (sharedDevice = undefined));
  }
  return { name: 'webgpu', adapter: [vendor, architecture].filter(Boolean).join(' ') || 'unnamed', device: await sharedDevice };
}

// WebGPU reports errors late, and goes on with objects that do nothing. `action` may not wait, since scopes nest.
async function guarded(device, action) {
  device.pushErrorScope('validation');
  device.pushErrorScope('out-of-memory');
  let result, scopes;
  try {
    result = action();
  } finally {
    scopes = [device.popErrorScope(), device.popErrorScope()];
  }
  const [exhausted, refused] = await Promise.all(scopes);
  if (exhausted) throw new FerruleError(STATUS.outOfMemory, 'the GPU is out of memory. Use a smaller model or batch.');
  if (refused) throw new FerruleError(STATUS.fail, `WebGPU refused the work: ${refused.message}`);
  return result;
}

// The first bytes of each buffer, once the queue's work is done.
async function readBack(device, parts) {
  const copies = [];
  try {
    await guarded(device, () => {
      const encoder = device.createCommandEncoder();
      for (const [buffer, bytes] of parts) {
        copies.push(device.createBuffer({ size: padded(bytes), usage: GPUBufferUsage.MAP_READ | GPUBufferUsage.COPY_DST }));
        encoder.copyBufferToBuffer(buffer, 0, copies.at(-1), 0, padded(bytes));
      }
      device.queue.submit([encoder.finish()]);
    });
    await Promise.all(copies.map((copy) => copy.mapAsync(GPUMapMode.READ))).catch((cause) => {
      throw new FerruleError(STATUS.fail, `the GPU was lost: ${cause.message} Create the session again.`, { cause });
    });
    return copies.map((copy, n) => copy.getMappedRange().slice(0, parts[n][1]));
  } finally {
    for (const copy of copies) copy.destroy();
  }
}

export class GpuBackend {
  #device;
  #description;
  #program;
  #location;
  #kept = new Map(); // The weights and the arena, by name.
  #pipelines = [];
  #loss;

  static async open(folder, description, options) {
    if (!description.webgpu) throw unsupported('the folder has no code for WebGPU. Compile the model with --target webgpu.');
    const { program, weights } = description.webgpu;
    const backend = new GpuBackend();
    backend.info = await openGpu(Boolean(options.executionProviders));
    backend.#device = backend.info.device;
    backend.#description = description;
    backend.#location = options.preferredOutputLocation;
    const loss = (backend.#loss = {}); // The device outlives the session, and must not keep it.
    backend.#device.lost.then(({ message }) => (loss.message = message));
    folder.expect(program, weights);
    try {
      backend.#program = JSON.parse(new TextDecoder().decode(await folder.read(program)));
      const calls = backend.#program.variants[0].body.flatMap((x) => x.algorithms ?? []).flatMap((x) => x.calls);
      await backend.#build(calls); // Before the weights, so that a fallback has not paid for them.
      await backend.#loadWeights(folder, weights);
    } catch (error) {
      backend.release();
      throw error;
    }
    return backend;
  }

  #build(calls) {
    return Promise.all(calls.map(({ shader }) => (this.#pipelines[shader] ??= this.#createPipeline(this.#program.shaders[shader]))));
  }

  async #createPipeline({ code, writes }) {
    const device = this.#device;
    const most = device.limits.maxStorageBuffersPerShaderStage;
    if (writes.length > most) throw unsupported(`a kernel binds ${writes.length} buffers, and the adapter takes ${most}`);
    const kinds = ['uniform', ...writes.map((isWritten) => (isWritten ? 'storage' : 'read-only-storage'))];
    const entries = kinds.map((type, binding) => ({ binding, visibility: GPUShaderStage.COMPUTE, buffer: { type } }));
    const layout = device.createBindGroupLayout({ entries });
    const module = await guarded(device, () => device.createShaderModule({ code }));
    const pipeline = await device.createComputePipelineAsync({
      layout: device.createPipelineLayout({ bindGroupLayouts: [layout] }),
      compute: { module, entryPoint: 'main' },
    });
    return { layout, pipeline };
  }

  #createBuffer(bytes, mappedAtCreation = false) {
    const { maxBufferSize, maxStorageBufferBindingSize } = this.#device.limits;
    const most = Math.min(maxBufferSize, maxStorageBufferBindingSize, LARGEST_BUFFER);
    if (bytes > most) {
      throw new FerruleError(STATUS.outOfMemory, `a tensor needs ${mebibytes(bytes)}, but the GPU binds at most ${mebibytes(most)}. Use a smaller batch.`);
    }
    const usage = GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_SRC | GPUBufferUsage.COPY_DST;
    return this.#device.createBuffer({ size: padded(bytes || 1), usage, mappedAtCreation });
  }

  async #loadWeights(folder, entry) {
    const cuts = this.#program.weightCuts;
    const views = await guarded(this.#device, () =>
      cuts.slice(1).map((end, n) => {
        this.#kept.set(`weights${n}`, this.#createBuffer(end - cuts[n], true));
        return new Uint8Array(this.#kept.get(`weights${n}`).getMappedRange());
      }),
    );
    await folder.stream(entry, (chunk, offset) =>
      views.forEach((view, n) => {
        const [start, end] = [Math.max(offset, cuts[n]), Math.min(offset + chunk.length, cuts[n + 1])];
        if (start < end) view.set(chunk.subarray(start - offset, end - offset), start - cuts[n]);
      }),
    );
    const identity = [...views[0].subarray(IDENTITY_START, IDENTITY_START + entry.version.length / 2)];
    if (identity.map((byte) => byte.toString(16).padStart(2, '0')).join('') !== entry.version) {
      throw new FerruleError(STATUS.badWeights, `the weights '${entry.file}' belong to another build. Copy the whole folder again.`);
    }
    for (const buffer of this.#kept.values()) buffer.unmap();
  }

  // `filled` names the outputs that go into the caller's tensors.
  async run(feeds, outputNames, filled) {
    if (this.#loss.message !== undefined) throw new FerruleError(STATUS.fail, `the GPU was lost: ${this.#loss.message} Create the session again.`);
    const { inputs: declared, outputs } = this.#description;
    const positions = outputNames.map((name) => requireName('output', name, outputs));
    const inputs = orderedInputs(feeds, declared);
    const plan = await Plan.of(this.#program, inputs, declared);
    const odd = plan.outputs.find(({ type }) => !TYPES[type]);
    if (odd) throw unsupported(`an output is ${odd.type}, which JavaScript has no array for. Cast it in the model.`);
    const pipelines = await this.#build(plan.dispatches);
    const own = new Map(); // This run's buffers, by name.
    try {
      await guarded(this.#device, () => this.#submit(plan, pipelines, this.#buffersFor(plan, inputs, own), own)).catch((error) => {
        this.#dropArena(); // Some of it may not exist.
        throw error;
      });
      const stays = (name) => !filled.includes(name) && (this.#location?.[name] ?? this.#location) === 'gpu-buffer';
      const fetched = positions.filter((_, n) => !stays(outputNames[n]));
      const parts = fetched.map((n) => [own.get(`output${n}`), byteCount(plan.outputs[n])]);
      const [status, ...contents] = await readBack(this.#device, [[own.get('status'), STATUS_BYTES], ...parts]);
      if (new BigInt64Array(status)[0]) throw plan.failure(new BigInt64Array(status));
      const results = positions.map((n) => {
        const { type, dims } = plan.outputs[n];
        if (fetched.includes(n)) return new Tensor(type, new TYPES[type].TypedArray(contents[fetched.indexOf(n)]), dims);
        return this.#onGpu(own.get(`output${n}`), type, dims);
      });
      for (const n of positions) if (!fetched.includes(n)) own.delete(`output${n}`);
      return results;
    } finally {
      for (const buffer of own.values()) buffer.destroy();
    }
  }

  #onGpu(buffer, type, dims) {
    const device = this.#device;
    const download = async () => new TYPES[type].TypedArray((await readBack(device, [[buffer, byteCount({ type, dims })]]))[0]);
    return Tensor.fromGpuBuffer(buffer, { dataType: type, dims, download, dispose: () => buffer.destroy() });
  }

  #buffersFor(plan, inputs, own) {
    const upload = (name, data) => {
      own.set(name, this.#createBuffer(data.byteLength, true));
      new Uint8Array(own.get(name).getMappedRange()).set(bytesOf(data));
      own.get(name).unmap();
    };
    for (const [name, bytes] of plan.arena) {
      if (this.#kept.get(name)?.size >= bytes) continue;
      this.#kept.get(name)?.destroy();
      this.#kept.set(name, this.#createBuffer(bytes));
    }
    const lent = new Map();
    inputs.forEach((x, n) => (x.location === 'gpu-buffer' ? lent.set(`input${n}`, x.gpuBuffer) : upload(`input${n}`, x.data)));
    plan.fills.forEach((data, name) => upload(name, data));
    plan.outputs.forEach((y, n) => own.set(`output${n}`, this.#createBuffer(byteCount(y))));
    own.set('status', this.#createBuffer(STATUS_BYTES));
    return new Map([...this.#kept, ...lent, ...own]);
  }

  #submit({ dispatches }, pipelines, buffers, own) {
    const device = this.#device;
    const { minUniformBufferOffsetAlignment, maxComputeWorkgroupsPerDimension } = device.limits;
    const stride = padded(4 * dispatches.reduce((most, { words }) => Math.max(most, words.length), 1), minUniformBufferOffsetAlignment);
    const given = device.createBuffer({ size: stride * dispatches.length, usage: GPUBufferUsage.UNIFORM, mappedAtCreation: true });
    own.set('given', given);
    const view = new Int32Array(given.getMappedRange());
    dispatches.forEach(({ words }, n) => view.set(words, (n * stride) / 4));
    given.unmap();
    const encoder = device.createCommandEncoder();
    const pass = encoder.beginComputePass();
    dispatches.forEach(({ buffers: names, groups }, n) => {
      const resources = [{ buffer: given, offset: n * stride, size: stride }, ...names.map((name) => ({ buffer: buffers.get(name) }))];
      const entries = resources.map((resource, binding) => ({ binding, resource }));
      const rows = Math.ceil(groups / maxComputeWorkgroupsPerDimension);
      pass.setPipeline(pipelines[n].pipeline);
      pass.setBindGroup(0, device.createBindGroup({ layout: pipelines[n].layout, entries }));
      pass.dispatchWorkgroups(Math.ceil(groups / rows), rows);
    });
    pass.end();
    device.queue.submit([encoder.finish()]);
  }

  #dropArena() {
    for (const [name, buffer] of this.#kept) {
      if (name.startsWith('arena') && this.#kept.delete(name)) buffer.destroy();
    }
  }

  release() {
    for (const buffer of this.#kept.values()) buffer.destroy();
  }
}
