package ferrule;

/** A type of element. A 16-bit float is held as its bits. */
public enum OnnxJavaType {
  FLOAT(1, 4, float.class),
  INT8(3, 1, byte.class),
  UINT8(2, 1, byte.class),
  INT16(5, 2, short.class),
  UINT16(4, 2, short.class),
  INT32(6, 4, int.class),
  UINT32(12, 4, int.class),
  INT64(7, 8, long.class),
  UINT64(13, 8, long.class),
  BOOL(9, 1, boolean.class),
  FLOAT16(10, 2, short.class),
  BFLOAT16(16, 2, short.class),
  DOUBLE(11, 8, double.class),
  UNKNOWN(0, 1, byte.class);

  final int code;
  public final int size;
  public final Class<?> clazz;

  OnnxJavaType(int code, int size, Class<?> clazz) {
    this.code = code;
    this.size = size;
    this.clazz = clazz;
  }

  static OnnxJavaType of(int code) {
    for (OnnxJavaType type : values()) {
      if (type.code == code) return type;
    }
    return UNKNOWN;
  }

  static OnnxJavaType of(Class<?> clazz) throws OrtException {
    for (OnnxJavaType type : values()) {
      if (type.clazz == clazz) return type;
    }
    throw new OrtException(OrtException.INVALID_ARGUMENT, "a tensor holds primitive numbers, and no " + clazz.getName());
  }
}
