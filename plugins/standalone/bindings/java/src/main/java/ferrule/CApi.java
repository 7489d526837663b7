package ferrule;

import com.sun.jna.Library;
import com.sun.jna.Native;
import com.sun.jna.Platform;
import com.sun.jna.Pointer;
import com.sun.jna.ptr.PointerByReference;
import java.io.IOException;
import java.math.BigInteger;
import java.nio.ByteBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.security.MessageDigest;
import java.security.NoSuchAlgorithmException;
import java.util.Map;
import java.util.regex.Matcher;
import java.util.regex.Pattern;

/** ferrule.h. Every target's size_t is a long, and a struct is passed as its bytes. */
interface CApi extends Library {
  int ferrule_open(String folder, ByteBuffer options, PointerByReference model);

  void ferrule_close(Pointer model);

  Pointer ferrule_input(Pointer model, long index);

  Pointer ferrule_output(Pointer model, long index);

  int ferrule_measure(Pointer model, ByteBuffer inputs, long inputCount, ByteBuffer outputs, long outputCount);

  int ferrule_run(
      Pointer model, ByteBuffer inputs, long inputCount, ByteBuffer outputs, long outputCount, ByteBuffer options);

  void ferrule_free(Pointer data);

  String ferrule_last_error();

  static CApi load(Path folder) throws OrtException {
    try {
      String description = Files.readString(folder.resolve("ferrule.json"));
      Path file = folder.resolve(field(description, "library")).toAbsolutePath();
      byte[] digest = MessageDigest.getInstance("SHA-256").digest(Files.readAllBytes(file));
      // The system's loader crashes on a library that is cut short.
      if (!String.format("%064x", new BigInteger(1, digest)).equals(field(description, "library_sha256"))) {
        throw new IOException(file + " is not the library that ferrule.json describes");
      }
      int lazyAndLocal = 1; // RTLD_LAZY. JNA's default would make one model's names those of all.
      Map<String, Object> options = Platform.isLinux() || Platform.isAndroid()
          ? Map.of(OPTION_STRING_ENCODING, "UTF-8", OPTION_OPEN_FLAGS, lazyAndLocal)
          : Map.of(OPTION_STRING_ENCODING, "UTF-8");
      return Native.load(file.toString(), CApi.class, options);
    } catch (IOException | NoSuchAlgorithmException | UnsatisfiedLinkError error) {
      throw new OrtException(OrtException.NO_SUCH_FILE, "cannot load a compiled model from '" + folder + "': " + error);
    }
  }

  /** Java has no JSON reader. These fields come before any text of the model's, and hold only plain characters. */
  private static String field(String description, String name) throws IOException {
    Matcher found = Pattern.compile("\"" + name + "\"\\s*:\\s*\"([\\w.]+)\"").matcher(description);
    if (!found.find()) throw new IOException("ferrule.json lacks '" + name + "'");
    return found.group(1);
  }
}
