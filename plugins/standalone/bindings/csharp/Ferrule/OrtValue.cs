using System.Buffers;

namespace Ferrule;

/// <summary>ONNX's codes.</summary>
public enum TensorElementType
{
    Float = 1,
    UInt8 = 2,
    Int8 = 3,
    UInt16 = 4,
    Int16 = 5,
    Int32 = 6,
    Int64 = 7,
    Bool = 9,
    Float16 = 10,
    Double = 11,
    UInt32 = 12,
    UInt64 = 13,
    BFloat16 = 16,
}

public sealed record OrtTensorTypeAndShapeInfo(TensorElementType ElementDataType, long[] Shape)
{
    public long ElementCount => Shape.Aggregate(1L, (count, size) => count * size);
}

/// <summary>A tensor over the caller's memory, or over an output's. Neither is copied. Dispose of it.</summary>
public sealed unsafe class OrtValue : IDisposable
{
    private static readonly Dictionary<Type, TensorElementType> Types = new()
    {
        [typeof(float)] = TensorElementType.Float,
        [typeof(byte)] = TensorElementType.UInt8,
        [typeof(sbyte)] = TensorElementType.Int8,
        [typeof(ushort)] = TensorElementType.UInt16,
        [typeof(short)] = TensorElementType.Int16,
        [typeof(int)] = TensorElementType.Int32,
        [typeof(long)] = TensorElementType.Int64,
        [typeof(bool)] = TensorElementType.Bool,
        [typeof(Half)] = TensorElementType.Float16,
        [typeof(double)] = TensorElementType.Double,
        [typeof(uint)] = TensorElementType.UInt32,
        [typeof(ulong)] = TensorElementType.UInt64,
    };

    private readonly OrtTensorTypeAndShapeInfo info;
    private readonly void* data;
    private readonly nuint bytes;
    private IDisposable? owner;

    private OrtValue(OrtTensorTypeAndShapeInfo info, void* data, nuint bytes, IDisposable owner)
    {
        this.info = info;
        this.data = data;
        this.bytes = bytes;
        this.owner = owner;
    }

    public static OrtValue CreateTensorValueFromMemory<T>(T[] data, long[] shape) where T : unmanaged =>
        CreateTensorValueFromMemory(data.AsMemory(), shape);

    /// <summary>The memory is pinned until the value is disposed of.</summary>
    public static OrtValue CreateTensorValueFromMemory<T>(Memory<T> data, long[] shape) where T : unmanaged
    {
        var info = new OrtTensorTypeAndShapeInfo(TypeOf<T>(), [.. shape]);
        if (shape.Any(size => size < 0) || info.ElementCount > data.Length)
        {
            throw new ArgumentException($"the shape [{string.Join(", ", shape)}] does not fit {data.Length} elements");
        }
        MemoryHandle pin = data.Pin();
        return new OrtValue(info, pin.Pointer, (nuint)data.Length * (nuint)sizeof(T), pin);
    }

    internal static OrtValue Adopt(CTensor* tensor, CApi api) =>
        new(InfoOf(tensor), tensor->Data, tensor->Bytes, new Owned((nint)tensor->Data, api.Free));

    internal static OrtTensorTypeAndShapeInfo InfoOf(CTensor* tensor) =>
        new(tensor->Type, new Span<long>(tensor->Shape, tensor->Rank).ToArray());

    internal void Describe(CTensor* tensor)
    {
        ObjectDisposedException.ThrowIf(owner is null, this);
        tensor->Data = data is null ? tensor : data; // An empty array has no address, which asks for an allocation.
        tensor->Bytes = bytes;
        tensor->Type = info.ElementDataType;
        tensor->Rank = info.Shape.Length;
        info.Shape.AsSpan(0, Math.Min(tensor->Rank, CTensor.MaxRank)).CopyTo(new Span<long>(tensor->Shape, CTensor.MaxRank));
    }

    private static TensorElementType TypeOf<T>() =>
        Types.TryGetValue(typeof(T), out var type) ? type : throw new ArgumentException($"no tensor holds {typeof(T)}");

    public OrtTensorTypeAndShapeInfo GetTensorTypeAndShape() => info with { Shape = [.. info.Shape] };

    /// <summary>Valid until the value is disposed of.</summary>
    public ReadOnlySpan<T> GetTensorDataAsSpan<T>() where T : unmanaged => GetTensorMutableDataAsSpan<T>();

    public Span<T> GetTensorMutableDataAsSpan<T>() where T : unmanaged
    {
        ObjectDisposedException.ThrowIf(owner is null, this);
        if (TypeOf<T>() != info.ElementDataType) throw new ArgumentException($"the tensor holds {info.ElementDataType}");
        return new Span<T>(data, checked((int)info.ElementCount));
    }

    public Span<byte> GetTensorMutableRawData()
    {
        ObjectDisposedException.ThrowIf(owner is null, this);
        return new Span<byte>(data, checked((int)bytes));
    }

    public void Dispose() => Interlocked.Exchange(ref owner, null)?.Dispose();
}

public interface IDisposableReadOnlyCollection<T> : IReadOnlyList<T>, IDisposable;

internal sealed class Results : List<OrtValue>, IDisposableReadOnlyCollection<OrtValue>
{
    public void Dispose() => ForEach(value => value.Dispose());
}
