package ferrule;

/** A model could not be opened or run. */
public class OrtException extends Exception {
  private static final long serialVersionUID = 1;
  static final int INVALID_ARGUMENT = 2;
  static final int NO_SUCH_FILE = 3;

  private final int status;

  OrtException(int status, String message) {
    super(message);
    this.status = status;
  }

  /** A {@code FerruleStatus} of ferrule.h. */
  public int getStatus() {
    return status;
  }
}
