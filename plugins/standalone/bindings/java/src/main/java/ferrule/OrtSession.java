package ferrule;

import com.sun.jna.Pointer;
import com.sun.jna.ptr.PointerByReference;
import java.lang.ref.Reference;
import java.nio.ByteBuffer;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Collections;
import java.util.Iterator;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.Set;
import java.util.concurrent.locks.ReentrantReadWriteLock;
import java.util.function.LongFunction;

/** A compiled model. Several threads may run it at once, and {@code close} waits for them. */
public final class OrtSession implements AutoCloseable {
  private static final int OPTIONS_BYTES = 32; // Of FerruleOptions, and of FerruleRunOptions.

  private final CApi api;
  private final Map<String, NodeInfo> inputInfo;
  private final Map<String, NodeInfo> outputInfo;
  private final ReentrantReadWriteLock lock = new ReentrantReadWriteLock();
  private Pointer model;

  OrtSession(String folder, SessionOptions options) throws OrtException {
    api = Libraries.load(Path.of(folder));
    PointerByReference opened = new PointerByReference();
    check(api.ferrule_open(folder, options(Math.max(options.threads, 0)), opened));
    model = opened.getValue();
    inputInfo = declarations(index -> api.ferrule_input(model, index));
    outputInfo = declarations(index -> api.ferrule_output(model, index));
  }

  /** Either struct of options, with the field that follows its size. */
  private static ByteBuffer options(long second) {
    return OnnxTensor.allocate(OPTIONS_BYTES).putLong(0, OPTIONS_BYTES).putLong(8, second);
  }

  private static Map<String, NodeInfo> declarations(LongFunction<Pointer> infoAt) {
    // Where each field of a FerruleInfo lies, after its name.
    final int typeAt = 8, rankAt = 12, shapeAt = 16, axesAt = 24;
    Map<String, NodeInfo> found = new LinkedHashMap<>();
    for (long index = 0; infoAt.apply(index) != null; index++) {
      Pointer info = infoAt.apply(index);
      String name = info.getPointer(0).getString(0, "UTF-8");
      int rank = info.getInt(rankAt);
      long[] shape = rank > 0 ? info.getPointer(shapeAt).getLongArray(0, rank) : new long[0];
      String[] axes = rank > 0 ? info.getPointer(axesAt).getStringArray(0, rank, "UTF-8") : new String[0];
      found.put(name, new NodeInfo(name, new TensorInfo(OnnxJavaType.of(info.getInt(typeAt)), shape, axes)));
    }
    return Collections.unmodifiableMap(found);
  }

  private void check(int status) throws OrtException {
    if (status != 0) throw new OrtException(status, api.ferrule_last_error());
  }

  public Map<String, NodeInfo> getInputInfo() {
    return inputInfo;
  }

  public Map<String, NodeInfo> getOutputInfo() {
    return outputInfo;
  }

  public Set<String> getInputNames() {
    return inputInfo.keySet();
  }

  public Set<String> getOutputNames() {
    return outputInfo.keySet();
  }

  public Result run(Map<String, OnnxTensor> inputs) throws OrtException {
    return run(inputs, getOutputNames(), Map.of(), null);
  }

  public Result run(Map<String, OnnxTensor> inputs, RunOptions options) throws OrtException {
    return run(inputs, getOutputNames(), Map.of(), options);
  }

  public Result run(Map<String, OnnxTensor> inputs, Set<String> outputs) throws OrtException {
    return run(inputs, outputs, Map.of(), null);
  }

  public Result run(Map<String, OnnxTensor> inputs, Set<String> outputs, RunOptions options) throws OrtException {
    return run(inputs, outputs, Map.of(), options);
  }

  public Result run(Map<String, OnnxTensor> inputs, Map<String, OnnxTensor> pinned) throws OrtException {
    return run(inputs, Set.of(), pinned, null);
  }

  /** The outputs in {@code pinned} are written into those tensors, and come first in the result. */
  public Result run(
      Map<String, OnnxTensor> inputs, Set<String> outputs, Map<String, OnnxTensor> pinned, RunOptions options)
      throws OrtException {
    List<String> inputNames = new ArrayList<>(inputs.keySet());
    TensorList given = new TensorList(inputNames);
    for (int n = 0; n < given.count; n++) given.set(n, inputs.get(inputNames.get(n)));
    List<String> names = new ArrayList<>(pinned.keySet());
    names.addAll(outputs);
    TensorList asked = new TensorList(names);
    OnnxTensor[] results = new OnnxTensor[asked.count];
    lock.readLock().lock();
    try {
      if (model == null) throw new IllegalStateException("the session is closed");
      check(api.ferrule_measure(model, given.memory, given.count, asked.memory, asked.count));
      for (int n = 0; n < asked.count; n++) {
        results[n] = n < pinned.size() ? usable(pinned, names.get(n), asked.type(n)) : null;
        if (results[n] == null && asked.hasShape(n)) results[n] = asked.allocate(n);
        if (results[n] != null) asked.set(n, results[n]);
      }
      ByteBuffer stop = options == null ? null : options(TensorList.addressOf(options.flag));
      check(api.ferrule_run(model, given.memory, given.count, asked.memory, asked.count, stop));
    } finally {
      lock.readLock().unlock();
      Reference.reachabilityFence(given);
      Reference.reachabilityFence(options);
    }
    for (int n = 0; n < asked.count; n++) {
      results[n] = results[n] == null ? copyOut(asked, n) : new OnnxTensor(results[n].data, asked.type(n), asked.shape(n));
    }
    return new Result(names, List.of(results));
  }

  private static OnnxTensor usable(Map<String, OnnxTensor> pinned, String name, OnnxJavaType type) throws OrtException {
    OnnxTensor tensor = pinned.get(name);
    if (tensor.getInfo().type == type && !tensor.data.isReadOnly()) return tensor;
    throw new OrtException(OrtException.INVALID_ARGUMENT, "output '" + name + "' needs a writable tensor of " + type);
  }

  /** For an output whose shape depends on data, so that the library allocated it. */
  private OnnxTensor copyOut(TensorList asked, int n) {
    try {
      OnnxTensor tensor = asked.allocate(n);
      if (tensor.bytes() > 0) tensor.getByteBuffer().put(asked.data(n).getByteBuffer(0, tensor.bytes()));
      return tensor;
    } finally {
      api.ferrule_free(asked.data(n));
    }
  }

  @Override
  public void close() {
    lock.writeLock().lock();
    try {
      api.ferrule_close(model);
      model = null;
    } finally {
      lock.writeLock().unlock();
    }
  }

  public static final class SessionOptions implements AutoCloseable {
    private int threads;

    /** With the caller's. By default, one for each physical core. */
    public void setIntraOpNumThreads(int threads) {
      this.threads = threads;
    }

    @Override
    public void close() {}
  }

  public static final class RunOptions implements AutoCloseable {
    private final ByteBuffer flag = OnnxTensor.allocate(Long.BYTES);

    /** From any thread. The runs that have these options end before their next kernel. */
    public void setTerminate(boolean terminate) {
      flag.putLong(0, terminate ? 1 : 0);
    }

    @Override
    public void close() {}
  }

  /** Its tensors stay valid after it, or the session, is closed. */
  public static final class Result implements AutoCloseable, Iterable<Map.Entry<String, OnnxTensor>> {
    private final List<OnnxTensor> values;
    private final Map<String, OnnxTensor> byName = new LinkedHashMap<>();

    private Result(List<String> names, List<OnnxTensor> values) {
      this.values = values;
      for (int n = 0; n < names.size(); n++) byName.put(names.get(n), values.get(n));
    }

    public int size() {
      return values.size();
    }

    public OnnxTensor get(int index) {
      return values.get(index);
    }

    public Optional<OnnxTensor> get(String name) {
      return Optional.ofNullable(byName.get(name));
    }

    @Override
    public Iterator<Map.Entry<String, OnnxTensor>> iterator() {
      return Collections.unmodifiableMap(byName).entrySet().iterator();
    }

    @Override
    public void close() {}
  }
}
