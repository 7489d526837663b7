package ferrule;

/** Opens sessions. It has no state, and is here so that programs written for onnxruntime keep their shape. */
public final class OrtEnvironment implements AutoCloseable {
  private static final OrtEnvironment INSTANCE = new OrtEnvironment();

  private OrtEnvironment() {}

  public static OrtEnvironment getEnvironment() {
    return INSTANCE;
  }

  /** The folder is one that {@code ferrule compile} wrote. */
  public OrtSession createSession(String folder) throws OrtException {
    return createSession(folder, new OrtSession.SessionOptions());
  }

  public OrtSession createSession(String folder, OrtSession.SessionOptions options) throws OrtException {
    return new OrtSession(folder, options);
  }

  @Override
  public void close() {}
}
