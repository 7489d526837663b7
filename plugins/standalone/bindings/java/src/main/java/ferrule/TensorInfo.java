package ferrule;

import java.util.Arrays;

/** A type and a shape. In a model's declaration, a free size is -1. */
public final class TensorInfo {
  public final OnnxJavaType type;
  private final long[] shape;
  private final String[] names;

  TensorInfo(OnnxJavaType type, long[] shape, String[] names) {
    this.type = type;
    this.shape = shape.clone();
    this.names = names;
  }

  public long[] getShape() {
    return shape.clone();
  }

  /** The name of each free size of a declaration, or "". */
  public String[] getDimensionNames() {
    return names.clone();
  }

  @Override
  public String toString() {
    return type + Arrays.toString(shape);
  }
}
