import ferrule.OnnxJavaType;
import ferrule.OnnxTensor;
import ferrule.OrtEnvironment;
import ferrule.OrtException;
import ferrule.OrtSession;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.FloatBuffer;
import java.nio.LongBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.Callable;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.TimeUnit;
import java.util.stream.IntStream;

/** Checks ENCODER MIXED FIRST SECOND: what the Java binding promises. test_bindings.py describes the folders. */
public class Checks {
  static final OrtEnvironment env = OrtEnvironment.getEnvironment();

  static void expect(boolean holds) {
    if (!holds) throw new AssertionError();
  }

  static void expectError(String text, Callable<?> action) {
    try {
      action.call();
    } catch (Exception error) {
      if (error.getMessage().contains(text)) return;
      throw new AssertionError(error);
    }
    throw new AssertionError("no error with: " + text);
  }

  static OnnxTensor row(long... numbers) {
    return OnnxTensor.createTensor(env, LongBuffer.wrap(numbers), new long[] {1, numbers.length});
  }

  static Map<String, OnnxTensor> feed(OnnxTensor ids) {
    return new HashMap<>(Map.of("input_ids", ids, "attention_mask", row(1, 0, 1), "token_type_ids", row(0, 0, 1)));
  }

  static ByteBuffer direct(int bytes) {
    return ByteBuffer.allocateDirect(bytes).order(ByteOrder.nativeOrder());
  }

  static void runs(String folder) throws Exception {
    OrtSession session = env.createSession(folder);
    expect(List.copyOf(session.getOutputNames()).equals(List.of("states", "kept")));
    var declared = session.getOutputInfo().get("states").getInfo();
    expect(declared.type == OnnxJavaType.FLOAT && Arrays.equals(declared.getShape(), new long[] {-1, -1, 48}));
    expect(Arrays.equals(declared.getDimensionNames(), new String[] {"batch", "length", ""}));
    OrtSession.Result results = session.run(feed(row(5, 6, 7)));
    FloatBuffer states = results.get(0).getFloatBuffer();
    expect(Arrays.deepEquals((long[][]) results.get("kept").get().getValue(), new long[][] {{0, 0}, {0, 2}}));
    expect(session.run(feed(row(5, 6, 7)), Set.of("kept")).size() == 1);

    // Neither buffer is copied: the first is filled after its tensor is made.
    LongBuffer ids = direct(8 * 5).asLongBuffer().position(2);
    FloatBuffer target = direct(4 * 3 * 48).asFloatBuffer();
    var shared = feed(OnnxTensor.createTensor(env, ids, new long[] {1, 3}));
    ids.put(new long[] {5, 6, 7});
    session.run(shared, Map.of("states", OnnxTensor.createTensor(env, target, new long[] {1, 3, 48})));
    expect(target.equals(states));
    var empty = Map.of("input_ids", row(), "attention_mask", row(), "token_type_ids", row());
    expect(Arrays.equals(session.run(empty).get(1).getInfo().getShape(), new long[] {2, 0}));

    expectError("the feed lacks 'attention_mask'", () -> session.run(Map.of("input_ids", row(5))));
    expectError("Did you mean 'states'", () -> session.run(shared, Set.of("state")));
    expectError("its data has 8", () -> session.run(feed(OnnxTensor.createTensor(env, LongBuffer.allocate(1), new long[] {1, 3}))));
    expectError("differ in length", () -> OnnxTensor.createTensor(env, new float[][] {{1, 2}, {3}}));
    IntStream.range(0, 1000).parallel().forEach(n -> {
      expectError("index " + (9000 + n) + " at [0, 1]", () -> session.run(feed(row(5, 9000 + n, 7))));
      try {
        expect(session.run(shared).get(0).getFloatBuffer().equals(states));
      } catch (OrtException error) {
        throw new AssertionError(error);
      }
      if (n % 250 == 0) System.gc();
    });
    session.close();
    session.close();
    expectError("is closed", () -> session.run(shared));
  }

  static void stops(String folder) throws Exception {
    var image = OnnxTensor.createTensor(env, new float[1][8][12][12]);
    try (OrtSession session = env.createSession(folder); var options = new OrtSession.RunOptions()) {
      CompletableFuture.delayedExecutor(50, TimeUnit.MILLISECONDS).execute(() -> options.setTerminate(true));
      var endless = Map.of("image", image, "turns", OnnxTensor.createTensor(env, 1L << 60));
      expectError("was stopped", () -> session.run(endless, options));
    }
  }

  static float answer(OrtSession session) throws OrtException {
    return ((float[]) session.run(Map.of("x", OnnxTensor.createTensor(env, new float[] {5}))).get(0).getValue())[0];
  }

  public static void main(String[] folders) throws Exception {
    runs(folders[0]);
    stops(folders[1]);
    OrtSession earlier = env.createSession(folders[2]);
    Files.move(Path.of(folders[2]), Path.of(folders[2] + "-old"));
    Files.move(Path.of(folders[3]), Path.of(folders[2]));
    expect(answer(env.createSession(folders[2])) == 7 && answer(earlier) == 10);
    expectError("a folder that `ferrule compile` wrote", () -> env.createSession(folders[3]));
  }
}
