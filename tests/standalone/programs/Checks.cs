// Checks ENCODER MIXED FIRST SECOND: what the C# binding promises. test_bindings.py describes the folders.
using System.Runtime.CompilerServices;
using Ferrule;

var session = new InferenceSession(args[0], new SessionOptions { IntraOpNumThreads = 2 });
Expect(session.OutputNames.SequenceEqual(["states", "kept"]));
Expect(session.OutputMetadata["states"].Dimensions.SequenceEqual([-1, -1, 48]));
Expect(session.OutputMetadata["states"].SymbolicDimensions.SequenceEqual(["batch", "length", ""]));
using var results = session.Run(null, Feed(5, 6, 7), session.OutputNames);
var states = results[0].GetTensorDataAsSpan<float>().ToArray();
Expect(results[1].GetTensorDataAsSpan<long>().SequenceEqual([0L, 0, 0, 2]));

// Neither array is copied: the first is filled after its value is made.
var ids = new long[3];
var target = new float[3 * 48];
var feed = Feed(ids);
new long[] { 5, 6, 7 }.CopyTo(ids, 0);
session.Run(null, feed.Keys, feed.Values, ["states"], [OrtValue.CreateTensorValueFromMemory(target, [1, 3, 48])]);
Expect(target.SequenceEqual(states));
Expect(session.Run(null, session.InputNames, [Row(), Row(), Row()], ["kept"])[0].GetTensorTypeAndShape().Shape is [2, 0]);

ExpectError("the feed lacks 'attention_mask'", () => session.Run(null, ["input_ids"], [Row(5)], ["kept"]));
ExpectError("Did you mean 'states'", () => session.Run(null, feed, ["state"]));
ExpectError("unlike its value", () => session.Run(null, feed.Keys, feed.Values, ["kept"], [Row(0, 0, 0, 0)]));
ExpectError("the tensor holds Float", () => results[0].GetTensorDataAsSpan<int>());
ExpectError("does not fit 2 elements", () => OrtValue.CreateTensorValueFromMemory(new float[2], [3]));
Parallel.For(0, 1000, n =>
{
    ExpectError($"index {9000 + n} at [0, 1]", () => session.Run(null, Feed(5, 9000 + n, 7), ["states"]));
    using var again = session.Run(null, feed, ["states"]);
    if (n % 250 == 0) GC.Collect();
    Expect(again[0].GetTensorDataAsSpan<float>().SequenceEqual(states));
});
session.Dispose();
Expect(results[0].GetTensorDataAsSpan<float>().SequenceEqual(states));
ExpectError("Ferrule.InferenceSession", () => session.Run(null, feed, ["states"]));

using var looping = new InferenceSession(args[1]);
var options = new RunOptions();
var image = OrtValue.CreateTensorValueFromMemory(new float[8 * 144], [1, 8, 12, 12]);
var turns = OrtValue.CreateTensorValueFromMemory(new[] { 1L << 60 }, []);
_ = Task.Delay(50).ContinueWith(_ => options.Terminate = true);
ExpectError("was stopped", () => looping.Run(options, ["image", "turns"], [image, turns], ["y"]));

using var earlier = new InferenceSession(args[2]);
Directory.Move(args[2], args[2] + "-old");
Directory.Move(args[3], args[2]);
Expect(Answer(new InferenceSession(args[2])) == 7 && Answer(earlier) == 10);
ExpectError("a folder that `ferrule compile` wrote", () => new InferenceSession(args[3]));

static OrtValue Row(params long[] numbers) => OrtValue.CreateTensorValueFromMemory(numbers, [1, numbers.Length]);

static Dictionary<string, OrtValue> Feed(params long[] ids) =>
    new() { ["input_ids"] = Row(ids), ["attention_mask"] = Row(1, 0, 1), ["token_type_ids"] = Row(0, 0, 1) };

static float Answer(InferenceSession session)
{
    using var results = session.Run(null, ["x"], [OrtValue.CreateTensorValueFromMemory(new[] { 5f }, [1])], ["y"]);
    return results[0].GetTensorDataAsSpan<float>()[0];
}

static void Expect(bool holds, [CallerArgumentExpression(nameof(holds))] string text = "")
{
    if (!holds) throw new Exception(text);
}

static void ExpectError(string text, Action action)
{
    try
    {
        action();
    }
    catch (Exception error) when (error.Message.Contains(text))
    {
        return;
    }
    throw new Exception($"no error with: {text}");
}
