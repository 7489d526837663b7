package ferrule;

import java.lang.invoke.MethodType;
import java.lang.reflect.Array;
import java.nio.Buffer;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.DoubleBuffer;
import java.nio.FloatBuffer;
import java.nio.IntBuffer;
import java.nio.LongBuffer;
import java.nio.ShortBuffer;
import java.util.Arrays;

/**
 * A tensor in a direct buffer, which the garbage collector frees. A direct buffer in the machine's byte order is used
 * as it is, from its position on. Any other data is copied.
 */
public final class OnnxTensor implements AutoCloseable {
  final Buffer data;
  private final TensorInfo info;

  OnnxTensor(Buffer data, OnnxJavaType type, long[] shape) {
    this.data = data;
    this.info = new TensorInfo(type, shape, new String[0]);
  }

  public static OnnxTensor createTensor(OrtEnvironment env, FloatBuffer data, long[] shape) {
    boolean isUsable = data.isDirect() && data.order() == ByteOrder.nativeOrder();
    Buffer own = isUsable ? data.slice() : allocate(4L * data.remaining()).asFloatBuffer().put(data.slice()).rewind();
    return new OnnxTensor(own, OnnxJavaType.FLOAT, shape);
  }

  public static OnnxTensor createTensor(OrtEnvironment env, DoubleBuffer data, long[] shape) {
    boolean isUsable = data.isDirect() && data.order() == ByteOrder.nativeOrder();
    Buffer own = isUsable ? data.slice() : allocate(8L * data.remaining()).asDoubleBuffer().put(data.slice()).rewind();
    return new OnnxTensor(own, OnnxJavaType.DOUBLE, shape);
  }

  public static OnnxTensor createTensor(OrtEnvironment env, IntBuffer data, long[] shape) {
    boolean isUsable = data.isDirect() && data.order() == ByteOrder.nativeOrder();
    Buffer own = isUsable ? data.slice() : allocate(4L * data.remaining()).asIntBuffer().put(data.slice()).rewind();
    return new OnnxTensor(own, OnnxJavaType.INT32, shape);
  }

  public static OnnxTensor createTensor(OrtEnvironment env, LongBuffer data, long[] shape) {
    boolean isUsable = data.isDirect() && data.order() == ByteOrder.nativeOrder();
    Buffer own = isUsable ? data.slice() : allocate(8L * data.remaining()).asLongBuffer().put(data.slice()).rewind();
    return new OnnxTensor(own, OnnxJavaType.INT64, shape);
  }

  /** Elements of any type, as bytes in the machine's order. */
  public static OnnxTensor createTensor(OrtEnvironment env, ByteBuffer data, long[] shape, OnnxJavaType type) {
    Buffer own = data.isDirect() ? data.slice() : allocate(data.remaining()).put(data.slice()).rewind();
    return new OnnxTensor(own, type, shape);
  }

  /** From nested arrays of primitives, such as a {@code float[][]}, or from a boxed scalar. */
  public static OnnxTensor createTensor(OrtEnvironment env, Object nested) throws OrtException {
    Class<?> element = nested.getClass();
    if (!element.isArray()) {
      Object one = Array.newInstance(MethodType.methodType(element).unwrap().returnType(), 1);
      Array.set(one, 0, nested);
      OnnxTensor vector = createTensor(env, one);
      return new OnnxTensor(vector.data, vector.info.type, new long[0]);
    }
    long[] shape = {};
    long count = 1;
    for (Object part = nested; element.isArray(); element = element.getComponentType()) {
      int length = part == null ? 0 : Array.getLength(part);
      shape = Arrays.copyOf(shape, shape.length + 1);
      shape[shape.length - 1] = length;
      count *= length;
      part = length == 0 ? null : Array.get(part, 0);
    }
    OnnxJavaType type = OnnxJavaType.of(element);
    ByteBuffer bytes = allocate(count * type.size);
    NestedArrays.write(nested, shape, 0, bytes);
    return new OnnxTensor(bytes.rewind(), type, shape);
  }

  static ByteBuffer allocate(long bytes) {
    if (bytes >= Integer.MAX_VALUE) throw new IllegalArgumentException("a Java buffer cannot hold " + bytes + " bytes");
    // One more, so that an empty buffer has an address too.
    return ByteBuffer.allocateDirect((int) bytes + 1).limit((int) bytes).slice().order(ByteOrder.nativeOrder());
  }

  long bytes() {
    return (long) data.capacity() * (data instanceof ByteBuffer ? 1 : info.type.size);
  }

  public TensorInfo getInfo() {
    return info;
  }

  /** A copy as nested arrays, or a boxed scalar. */
  public Object getValue() {
    int[] shape = Arrays.stream(info.getShape()).mapToInt(Math::toIntExact).toArray();
    Object nested = Array.newInstance(info.type.clazz, shape.length == 0 ? new int[] {1} : shape);
    NestedArrays.read(view(), nested);
    return shape.length == 0 ? Array.get(nested, 0) : nested;
  }

  /** This and the other getters give a view that copies nothing, or null if the type is another. */
  public FloatBuffer getFloatBuffer() {
    return viewAs(FloatBuffer.class);
  }

  public DoubleBuffer getDoubleBuffer() {
    return viewAs(DoubleBuffer.class);
  }

  public ShortBuffer getShortBuffer() {
    return viewAs(ShortBuffer.class);
  }

  public IntBuffer getIntBuffer() {
    return viewAs(IntBuffer.class);
  }

  public LongBuffer getLongBuffer() {
    return viewAs(LongBuffer.class);
  }

  /** The bytes of any tensor but one that was made from a buffer of wider elements. */
  public ByteBuffer getByteBuffer() {
    return data instanceof ByteBuffer ? ((ByteBuffer) data).duplicate().order(ByteOrder.nativeOrder()) : null;
  }

  private <T> T viewAs(Class<T> kind) {
    Buffer view = view();
    return kind.isInstance(view) ? kind.cast(view) : null;
  }

  private Buffer view() {
    ByteBuffer bytes = getByteBuffer();
    Class<?> element = info.type.clazz;
    if (bytes == null) return data.duplicate();
    if (element == float.class) return bytes.asFloatBuffer();
    if (element == double.class) return bytes.asDoubleBuffer();
    if (element == short.class) return bytes.asShortBuffer();
    if (element == int.class) return bytes.asIntBuffer();
    return element == long.class ? bytes.asLongBuffer() : bytes;
  }

  @Override
  public void close() {}
}
