import ferrule.OnnxTensor;
import ferrule.OrtEnvironment;
import ferrule.OrtException;
import ferrule.OrtSession;
import java.util.Map;

/** Embeds a sentence's tokens with a compiled BERT-like model: java Example.java FOLDER */
public class Example {
  public static void main(String[] arguments) throws OrtException {
    OrtEnvironment env = OrtEnvironment.getEnvironment();
    Map<String, OnnxTensor> inputs = Map.of(
        "input_ids", OnnxTensor.createTensor(env, new long[][] {{101, 7592, 2088, 102}}),
        "attention_mask", OnnxTensor.createTensor(env, new long[][] {{1, 1, 1, 1}}),
        "token_type_ids", OnnxTensor.createTensor(env, new long[][] {{0, 0, 0, 0}}));
    try (OrtSession session = env.createSession(arguments[0]); OrtSession.Result results = session.run(inputs)) {
      long[] shape = results.get(0).getInfo().getShape();
      float[] first = ((float[][][]) results.get(0).getValue())[0][0];
      System.out.println(shape[0] + " " + shape[1] + " " + shape[2]);
      System.out.println(first[0] + " " + first[1] + " " + first[2] + " " + first[3]);
    }
  }
}
