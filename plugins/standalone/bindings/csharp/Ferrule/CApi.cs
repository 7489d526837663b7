using System.Runtime.InteropServices;
using System.Security.Cryptography;
using System.Text.Json;

namespace Ferrule;

/// <summary>A model could not be opened or run.</summary>
public sealed class FerruleException(int status, string message) : Exception(message)
{
    internal const int InvalidArgument = 2;
    internal const int NoSuchFile = 3;

    /// <summary>A FerruleStatus of ferrule.h.</summary>
    public int Status { get; } = status;
}

internal unsafe struct CTensor
{
    public const int MaxRank = 16;

    public nint Name;
    public void* Data;
    public nuint Bytes;
    public TensorElementType Type;
    public int Rank;
    public fixed long Shape[MaxRank];
}

[StructLayout(LayoutKind.Sequential)]
internal unsafe struct CInfo
{
    public nint Name;
    public TensorElementType Type;
    public int Rank;
    public long* Shape;
    public nint* Axes;
}

[StructLayout(LayoutKind.Sequential)]
internal struct COptions
{
    public nuint Size;
    public nuint Threads;
    public nint Cpu;
    public nint Code;
}

[StructLayout(LayoutKind.Sequential)]
internal unsafe struct CRunOptions
{
    public nuint Size;
    public long* Stop;
    public nint Error;
    public nuint ErrorSize;
}

/// <summary>ferrule.h, for the library in a compiled folder. It stays loaded.</summary>
internal sealed unsafe class CApi
{
    private const int Format = 1;
    private static readonly Dictionary<string, List<string>> Builds = []; // The digests that were loaded from each path.

    public readonly delegate* unmanaged<nint, COptions*, nint*, int> Open;
    public readonly delegate* unmanaged<nint, void> Close;
    public readonly delegate* unmanaged<nint, nuint, CInfo*> Input;
    public readonly delegate* unmanaged<nint, nuint, CInfo*> Output;
    public readonly delegate* unmanaged<nint, CTensor*, nuint, CTensor*, nuint, CRunOptions*, int> Run;
    public readonly delegate* unmanaged<nint, void> Free;
    private readonly delegate* unmanaged<nint> lastError;

    public CApi(string folder)
    {
        var library = Load(folder);
        nint Find(string name) => NativeLibrary.GetExport(library, name);
        Open = (delegate* unmanaged<nint, COptions*, nint*, int>)Find("ferrule_open");
        Close = (delegate* unmanaged<nint, void>)Find("ferrule_close");
        Input = (delegate* unmanaged<nint, nuint, CInfo*>)Find("ferrule_input");
        Output = (delegate* unmanaged<nint, nuint, CInfo*>)Find("ferrule_output");
        Run = (delegate* unmanaged<nint, CTensor*, nuint, CTensor*, nuint, CRunOptions*, int>)Find("ferrule_run");
        Free = (delegate* unmanaged<nint, void>)Find("ferrule_free");
        lastError = (delegate* unmanaged<nint>)Find("ferrule_last_error");
    }

    public void Check(int status)
    {
        if (status != 0) throw new FerruleException(status, Marshal.PtrToStringUTF8(lastError())!);
    }

    /// <summary>The system knows a loaded library by its path, so one compiled anew there needs another.</summary>
    private static string Spelling(string file, string digest)
    {
        lock (Builds)
        {
            if (!Builds.TryGetValue(file, out var seen)) Builds[file] = seen = [];
            if (!seen.Contains(digest)) seen.Add(digest);
            var dots = Enumerable.Repeat(".", seen.IndexOf(digest));
            return Path.Combine([Path.GetDirectoryName(file)!, .. dots, Path.GetFileName(file)]);
        }
    }

    private static nint Load(string folder)
    {
        try
        {
            using var document = JsonDocument.Parse(File.ReadAllText(Path.Combine(folder, "ferrule.json")));
            var description = document.RootElement;
            if (description.GetProperty("format").GetInt32() > Format) throw new IOException("it needs a later release");
            var file = Path.GetFullPath(Path.Combine(folder, description.GetProperty("library").ToString()));
            var digest = Convert.ToHexString(SHA256.HashData(File.ReadAllBytes(file)));
            // The system's loader crashes on a library that is cut short.
            if (!digest.Equals(description.GetProperty("library_sha256").ToString(), StringComparison.OrdinalIgnoreCase))
            {
                throw new IOException($"{file} is not the library that ferrule.json describes");
            }
            return NativeLibrary.Load(Spelling(file, digest));
        }
        catch (Exception error) when (error is SystemException or JsonException)
        {
            var message = $"cannot load a folder that `ferrule compile` wrote from '{folder}': {error.Message}";
            throw new FerruleException(FerruleException.NoSuchFile, message);
        }
    }
}

/// <summary>A model or an output of the library's, which is let go once nothing uses it.</summary>
internal sealed unsafe class Owned : SafeHandle
{
    private readonly delegate* unmanaged<nint, void> release;

    public Owned(nint pointer, delegate* unmanaged<nint, void> release) : base(0, true)
    {
        this.release = release;
        SetHandle(pointer);
    }

    public override bool IsInvalid => handle == 0;

    protected override bool ReleaseHandle()
    {
        release(handle);
        return true;
    }
}
