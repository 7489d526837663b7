package ferrule;

/** An input or an output, as the model declares it. */
public final class NodeInfo {
  private final String name;
  private final TensorInfo info;

  NodeInfo(String name, TensorInfo info) {
    this.name = name;
    this.info = info;
  }

  public String getName() {
    return name;
  }

  public TensorInfo getInfo() {
    return info;
  }
}
