// on_onnxruntime.mjs MODEL: a program for onnxruntime-node that knows nothing of Ferrule.
import assert from 'node:assert/strict';
import { readFileSync } from 'node:fs';
import ort from 'onnxruntime-node';

const row = (...numbers) => new ort.Tensor('int64', numbers, [1, numbers.length]);
const feeds = { input_ids: row(101, 7592, 2088, 102), attention_mask: row(1, 1, 1, 1), token_type_ids: row(0, 0, 0, 0) };
const session = await ort.InferenceSession.create(process.argv[2], { intraOpNumThreads: 2, graphOptimizationLevel: 'all' });
const states = (await session.run(feeds))[session.outputNames[0]];
assert.deepEqual(session.inputNames, Object.keys(feeds));
assert.equal(session.outputMetadata[0].shape[2], states.dims[2]);
await assert.rejects(session.run({ ...feeds, token_type_ids: row(0, 0, 5, 0) }), /holds the index 5 at \[0, 2\]/);
await session.release();

const fromBytes = await ort.InferenceSession.create(readFileSync(process.argv[2]), { executionProviders: ['cpu'] });
assert.deepEqual((await fromBytes.run(feeds))[session.outputNames[0]].data, states.data);
console.log(states.dims.join(' '));
console.log(states.data.slice(0, 4).join(' '));
