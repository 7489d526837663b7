// Embeds a sentence's tokens with a compiled BERT-like model. The argument is its folder.
using Ferrule;

using var session = new InferenceSession(args[0]);
using var ids = OrtValue.CreateTensorValueFromMemory(new long[] { 101, 7592, 2088, 102 }, [1, 4]);
using var mask = OrtValue.CreateTensorValueFromMemory(new long[] { 1, 1, 1, 1 }, [1, 4]);
using var types = OrtValue.CreateTensorValueFromMemory(new long[4], [1, 4]);
var inputs = new Dictionary<string, OrtValue>
{
    ["input_ids"] = ids,
    ["attention_mask"] = mask,
    ["token_type_ids"] = types,
};
using var results = session.Run(null, inputs, session.OutputNames);
Console.WriteLine(string.Join(" ", results[0].GetTensorTypeAndShape().Shape));
Console.WriteLine(string.Join(" ", results[0].GetTensorDataAsSpan<float>()[..4].ToArray()));
