using System.Runtime.InteropServices;

namespace Ferrule;

public sealed class SessionOptions : IDisposable
{
    /// <summary>With the caller's. By default, one for each physical core.</summary>
    public int IntraOpNumThreads { get; set; }

    public void Dispose() { }
}

public sealed class RunOptions : IDisposable
{
    internal readonly long[] Flag = new long[1];

    /// <summary>From any thread. The runs that have these options end before their next kernel.</summary>
    public bool Terminate
    {
        get => Volatile.Read(ref Flag[0]) != 0;
        set => Volatile.Write(ref Flag[0], value ? 1 : 0);
    }

    public void Dispose() { }
}

/// <summary>An input or an output, as the model declares it. A free size is -1.</summary>
public sealed record NodeMetadata(TensorElementType ElementDataType, int[] Dimensions, string[] SymbolicDimensions);

/// <summary>A compiled model. Several threads may run it at once, and it outlives Dispose until they are done.</summary>
public sealed unsafe class InferenceSession : IDisposable
{
    private readonly CApi api;
    private readonly Owned model;

    /// <summary>The folder is one that `ferrule compile` wrote.</summary>
    public InferenceSession(string folder, SessionOptions? options = null)
    {
        api = new CApi(folder);
        var threads = Math.Max(options?.IntraOpNumThreads ?? 0, 0);
        var settings = new COptions { Size = (nuint)sizeof(COptions), Threads = (nuint)threads };
        var path = Marshal.StringToCoTaskMemUTF8(folder);
        nint opened;
        var status = api.Open(path, &settings, &opened);
        Marshal.FreeCoTaskMem(path);
        api.Check(status);
        model = new Owned(opened, api.Close);
        (InputNames, InputMetadata) = Declarations(api.Input, opened);
        (OutputNames, OutputMetadata) = Declarations(api.Output, opened);
    }

    public IReadOnlyList<string> InputNames { get; }
    public IReadOnlyList<string> OutputNames { get; }
    public IReadOnlyDictionary<string, NodeMetadata> InputMetadata { get; }
    public IReadOnlyDictionary<string, NodeMetadata> OutputMetadata { get; }

    public IDisposableReadOnlyCollection<OrtValue> Run(
        RunOptions? options, IReadOnlyDictionary<string, OrtValue> inputs, IReadOnlyCollection<string> outputNames) =>
        Run(options, [.. inputs.Keys], [.. inputs.Values], outputNames);

    public IDisposableReadOnlyCollection<OrtValue> Run(
        RunOptions? options, IReadOnlyCollection<string> inputNames, IReadOnlyCollection<OrtValue> inputValues,
        IReadOnlyCollection<string> outputNames)
    {
        var results = new Results();
        fixed (CTensor* outputs = Call(options, inputNames, inputValues, outputNames, null))
        {
            for (var n = 0; n < outputNames.Count; n++) results.Add(OrtValue.Adopt(outputs + n, api));
        }
        return results;
    }

    /// <summary>Writes into the given values, which must have the outputs' types and shapes.</summary>
    public void Run(
        RunOptions? options, IReadOnlyCollection<string> inputNames, IReadOnlyCollection<OrtValue> inputValues,
        IReadOnlyCollection<string> outputNames, IReadOnlyCollection<OrtValue> outputValues)
    {
        fixed (CTensor* outputs = Call(options, inputNames, inputValues, outputNames, outputValues))
        {
            var output = outputs;
            foreach (var (name, value) in outputNames.Zip(outputValues))
            {
                var found = OrtValue.InfoOf(output++);
                var given = value.GetTensorTypeAndShape();
                if (found.ElementDataType == given.ElementDataType && found.Shape.SequenceEqual(given.Shape)) continue;
                var message = $"output '{name}' is {found.ElementDataType}[{string.Join(", ", found.Shape)}], unlike its value";
                throw new FerruleException(FerruleException.InvalidArgument, message);
            }
        }
    }

    public void Dispose() => model.Dispose();

    private CTensor[] Call(
        RunOptions? options, IReadOnlyCollection<string> inputNames, IReadOnlyCollection<OrtValue> inputValues,
        IReadOnlyCollection<string> outputNames, IReadOnlyCollection<OrtValue>? outputValues)
    {
        if (inputNames.Count != inputValues.Count || outputNames.Count != (outputValues?.Count ?? outputNames.Count))
        {
            throw new ArgumentException("there must be as many values as names");
        }
        ObjectDisposedException.ThrowIf(model.IsClosed, this);
        var tensors = new CTensor[outputNames.Count + inputNames.Count];
        var isHeld = false;
        try
        {
            model.DangerousAddRef(ref isHeld);
            fixed (CTensor* outputs = tensors)
            fixed (long* stop = options?.Flag)
            {
                var inputs = outputs + outputNames.Count;
                Describe(outputs, outputNames, outputValues ?? []);
                Describe(inputs, inputNames, inputValues);
                var settings = new CRunOptions { Size = (nuint)sizeof(CRunOptions), Stop = stop };
                var handle = model.DangerousGetHandle();
                api.Check(api.Run(handle, inputs, (nuint)inputNames.Count, outputs, (nuint)outputNames.Count, &settings));
            }
            return tensors;
        }
        finally
        {
            foreach (var tensor in tensors) Marshal.FreeCoTaskMem(tensor.Name);
            if (isHeld) model.DangerousRelease();
            GC.KeepAlive(inputValues);
            GC.KeepAlive(outputValues);
        }
    }

    private static void Describe(CTensor* tensors, IEnumerable<string> names, IEnumerable<OrtValue> values)
    {
        var n = 0;
        foreach (var name in names) tensors[n++].Name = Marshal.StringToCoTaskMemUTF8(name ?? "");
        foreach (var value in values) value.Describe(tensors++);
    }

    private static (List<string>, Dictionary<string, NodeMetadata>) Declarations(
        delegate* unmanaged<nint, nuint, CInfo*> infoAt, nint model)
    {
        var names = new List<string>();
        var found = new Dictionary<string, NodeMetadata>();
        for (CInfo* info; (info = infoAt(model, (nuint)names.Count)) != null;)
        {
            var rank = Math.Max(info->Rank, 0);
            var sizes = Array.ConvertAll(new Span<long>(info->Shape, rank).ToArray(), size => (int)size);
            var axes = Array.ConvertAll(new Span<nint>(info->Axes, rank).ToArray(), x => Marshal.PtrToStringUTF8(x)!);
            names.Add(Marshal.PtrToStringUTF8(info->Name)!);
            found[names[^1]] = new NodeMetadata(info->Type, sizes, axes);
        }
        return (names, found);
    }
}
