package ferrule;

import java.lang.reflect.Array;
import java.nio.Buffer;
import java.nio.ByteBuffer;
import java.nio.DoubleBuffer;
import java.nio.FloatBuffer;
import java.nio.IntBuffer;
import java.nio.LongBuffer;
import java.nio.ShortBuffer;

/** Copies between a buffer and arrays of arrays, row by row. */
final class NestedArrays {
  private NestedArrays() {}

  static void write(Object part, long[] shape, int axis, ByteBuffer target) throws OrtException {
    if (part == null || Array.getLength(part) != shape[axis]) {
      throw new OrtException(OrtException.INVALID_ARGUMENT, "the arrays along axis " + axis + " differ in length");
    }
    if (part instanceof Object[]) {
      for (Object inner : (Object[]) part) write(inner, shape, axis + 1, target);
      return;
    }
    int end = target.position() + (int) shape[axis] * OnnxJavaType.of(part.getClass().getComponentType()).size;
    if (part instanceof float[]) target.asFloatBuffer().put((float[]) part);
    else if (part instanceof double[]) target.asDoubleBuffer().put((double[]) part);
    else if (part instanceof short[]) target.asShortBuffer().put((short[]) part);
    else if (part instanceof int[]) target.asIntBuffer().put((int[]) part);
    else if (part instanceof long[]) target.asLongBuffer().put((long[]) part);
    else if (part instanceof byte[]) target.put((byte[]) part);
    else for (boolean flag : (boolean[]) part) target.put((byte) (flag ? 1 : 0));
    target.position(end);
  }

  static void read(Buffer source, Object part) {
    if (part instanceof Object[]) for (Object inner : (Object[]) part) read(source, inner);
    else if (part instanceof float[]) ((FloatBuffer) source).get((float[]) part);
    else if (part instanceof double[]) ((DoubleBuffer) source).get((double[]) part);
    else if (part instanceof short[]) ((ShortBuffer) source).get((short[]) part);
    else if (part instanceof int[]) ((IntBuffer) source).get((int[]) part);
    else if (part instanceof long[]) ((LongBuffer) source).get((long[]) part);
    else if (part instanceof byte[]) ((ByteBuffer) source).get((byte[]) part);
    else for (int n = 0; n < Array.getLength(part); n++) Array.setBoolean(part, n, ((ByteBuffer) source).get() != 0);
  }
}
