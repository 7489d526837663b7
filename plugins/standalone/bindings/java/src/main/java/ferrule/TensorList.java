package ferrule;

import com.sun.jna.Native;
import com.sun.jna.Pointer;
import java.nio.Buffer;
import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.List;

/** An array of FerruleTensors. It keeps what they point to from being collected. */
final class TensorList {
  private static final int MAX_RANK = 16;
  // Where each field lies, in bytes.
  private static final int NAME = 0;
  private static final int DATA = 8;
  private static final int BYTES = 16;
  private static final int TYPE = 24;
  private static final int RANK = 28;
  private static final int SHAPE = 32;
  private static final int STRIDE = SHAPE + 8 * MAX_RANK;

  final ByteBuffer memory;
  final int count;
  private final List<Buffer> held = new ArrayList<>();

  TensorList(List<String> names) {
    count = names.size();
    byte[] text = (String.join("\0", names) + "\0").getBytes(StandardCharsets.UTF_8);
    memory = OnnxTensor.allocate((long) STRIDE * count + text.length);
    memory.duplicate().position(STRIDE * count).put(text);
    long name = addressOf(memory) + (long) STRIDE * count;
    for (int n = 0; n < count; n++) {
      memory.putLong(n * STRIDE + NAME, name);
      name += names.get(n).getBytes(StandardCharsets.UTF_8).length + 1;
    }
  }

  static long addressOf(Buffer direct) {
    return Pointer.nativeValue(Native.getDirectBufferPointer(direct));
  }

  void set(int n, OnnxTensor tensor) {
    long[] shape = tensor.getInfo().getShape();
    held.add(tensor.data);
    memory.putLong(n * STRIDE + DATA, addressOf(tensor.data));
    memory.putLong(n * STRIDE + BYTES, tensor.bytes());
    memory.putInt(n * STRIDE + TYPE, tensor.getInfo().type.code);
    memory.putInt(n * STRIDE + RANK, shape.length);
    for (int axis = 0; axis < Math.min(shape.length, MAX_RANK); axis++) {
      memory.putLong(n * STRIDE + SHAPE + 8 * axis, shape[axis]);
    }
  }

  boolean hasShape(int n) {
    return memory.getInt(n * STRIDE + RANK) >= 0;
  }

  long[] shape(int n) {
    long[] shape = new long[memory.getInt(n * STRIDE + RANK)];
    for (int axis = 0; axis < shape.length; axis++) shape[axis] = memory.getLong(n * STRIDE + SHAPE + 8 * axis);
    return shape;
  }

  OnnxJavaType type(int n) {
    return OnnxJavaType.of(memory.getInt(n * STRIDE + TYPE));
  }

  Pointer data(int n) {
    return new Pointer(memory.getLong(n * STRIDE + DATA));
  }

  /** A new tensor of the type and shape that the library has set. */
  OnnxTensor allocate(int n) {
    return new OnnxTensor(OnnxTensor.allocate(memory.getLong(n * STRIDE + BYTES)), type(n), shape(n));
  }
}
