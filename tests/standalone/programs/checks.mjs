// checks.mjs ENCODER MIXED FIRST SECOND: what the Node binding promises. test_bindings.py describes the folders.
import assert from 'node:assert/strict';
import { renameSync, truncateSync } from 'node:fs';
import { pathToFileURL } from 'node:url';
import { FerruleError, InferenceSession, Tensor } from 'ferrule-node';

const [encoder, mixed, first, second] = process.argv.slice(2);
const row = (...numbers) => new Tensor('int64', numbers, [1, numbers.length]);
const feeds = { input_ids: row(5, 6, 7), attention_mask: row(1, 0, 1), token_type_ids: row(0, 0, 1) };

const session = await InferenceSession.create(encoder, { intraOpNumThreads: 2 });
assert.deepEqual(session.outputNames, ['states', 'kept']);
assert.deepEqual(session.outputMetadata[0].shape, ['batch', 'length', 48]);
const { states, kept } = await session.run(feeds);
assert.deepEqual([kept.dims, [...kept.data]], [[2, 2], [0n, 0n, 0n, 2n]]);
assert.deepEqual(Object.keys(await session.run(feeds, ['kept'])), ['kept']);

const target = new Tensor(new Float32Array(new ArrayBuffer(1000), 40, 3 * 48), [1, 3, 48]);
assert.equal((await session.run(feeds, { states: target })).states.data, target.data);
assert.deepEqual(target.data, states.data);
const empty = await session.run(Object.fromEntries(session.inputNames.map((name) => [name, row()])));
assert.deepEqual([empty.states.dims, empty.kept.dims], [[1, 0, 48], [2, 0]]);

await assert.rejects(session.run({ ...feeds, input_ids: row(5, 9000, 7) }), /holds the index 9000 at \[0, 1\]/);
await assert.rejects(session.run({ input_ids: row(5) }), (error) => error instanceof FerruleError && error.status === 2);
await assert.rejects(session.run({ ...feeds, input_ids: [5, 6, 7] }), /must be a Tensor/);
await assert.rejects(session.run(feeds, { state: null }), /Did you mean 'states'/);
await assert.rejects(session.run(feeds, { states: new Tensor(new Float32Array(2)) }), /its buffer has 8/);
await assert.rejects(session.run(Object.values(feeds)), /an object with a Tensor for each input: { input_ids,/);
for (const model of ['model.onnx', new Uint8Array(9)]) await assert.rejects(InferenceSession.create(model), /Make one with/);
assert.deepEqual((await InferenceSession.create(pathToFileURL(encoder))).outputNames, session.outputNames);
assert.throws(() => new Tensor('float32', [1, 2], [3]), /cannot hold 2 elements/);

const many = Array.from({ length: 1000 }, (_, n) => session.run(n % 7 ? feeds : { ...feeds, input_ids: row(0, -9000 - n, 0) }));
const outcomes = Promise.allSettled(many);
globalThis.gc();
await session.release();
(await outcomes).forEach(({ value, reason }, n) => {
  if (n % 7) assert.deepEqual(value.states.data, states.data);
  else assert.match(reason.message, new RegExp(`index ${-9000 - n} `));
});
await assert.rejects(session.run(feeds), /has been released/);

// Only the event loop can end this run.
const looping = await InferenceSession.create(mixed);
const endless = { image: new Tensor(new Float32Array(8 * 144), [1, 8, 12, 12]), turns: new Tensor('int64', [2n ** 60n], []) };
const controller = new AbortController();
setTimeout(() => controller.abort(new Error('enough')), 50);
await assert.rejects(looping.run(endless, { signal: controller.signal }), /enough/);
await assert.rejects(looping.run(endless, { terminate: true }), /was stopped/);

const answer = async (opened) => (await opened.run({ x: new Tensor('float32', [5]) })).y.data[0];
const earlier = await InferenceSession.create(first);
renameSync(first, `${first}-old`);
renameSync(second, first);
assert.deepEqual([await answer(await InferenceSession.create(first)), await answer(earlier)], [7, 10]);
await assert.rejects(InferenceSession.create(second), /not a folder that `ferrule compile` wrote/);
truncateSync(`${first}-old/ferrule.json`, 10);
await assert.rejects(InferenceSession.create(`${first}-old`), /not a folder that `ferrule compile` wrote/);
