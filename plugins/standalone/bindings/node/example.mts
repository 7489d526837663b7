// Embeds a sentence's tokens with a compiled BERT-like model: node example.mts FOLDER
import { InferenceSession, Tensor } from 'ferrule-node';

declare const process: { argv: string[] };

const session = await InferenceSession.create(process.argv[2]);
const ids = [101, 7592, 2088, 102];
const row = (numbers: number[]) => new Tensor('int64', numbers, [1, numbers.length]);
const results = await session.run({
  input_ids: row(ids),
  attention_mask: row(ids.map(() => 1)),
  token_type_ids: row(ids.map(() => 0)),
});
const states = results[session.outputNames[0]];
console.log(states.dims.join(' '));
console.log(states.data.slice(0, 4).join(' '));
await session.release();
