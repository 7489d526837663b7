import { InferenceSession, Tensor } from './compiled/ferrule.mjs';

export async function main(folder: string) {
  const session = await InferenceSession.create(folder, {
    onProgress: ({ loaded, total }) => console.debug(`${loaded} of ${total} bytes`),
  });
  const row = (numbers: number[]) => new Tensor('int64', numbers, [1, numbers.length]);
  const results = await session.run({
    input_ids: row([101, 7592, 102]),
    attention_mask: row([1, 1, 1]),
    token_type_ids: row([0, 0, 0]),
  });
  return results[session.outputNames[0]].dims;
}
