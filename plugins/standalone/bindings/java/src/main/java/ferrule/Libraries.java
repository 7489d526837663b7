package ferrule;

import com.sun.jna.Library;
import com.sun.jna.Native;
import com.sun.jna.Platform;
import java.io.IOException;
import java.math.BigInteger;
import java.nio.file.Files;
import java.nio.file.Path;
import java.security.MessageDigest;
import java.security.NoSuchAlgorithmException;
import java.util.HashMap;
import java.util.Map;
import java.util.regex.Matcher;
import java.util.regex.Pattern;

/** Loads the library in a compiled folder. It stays loaded. */
final class Libraries {
  private static final int FORMAT = 1;
  private static final int RTLD_LAZY = 1; // JNA's default would make one model's names those of all.
  private static final Map<Path, Map<String, CApi>> BUILDS = new HashMap<>(); // By path, and then by digest.

  private Libraries() {}

  static synchronized CApi load(Path folder) throws OrtException {
    try {
      String description = Files.readString(folder.resolve("ferrule.json"));
      if (Integer.parseInt(field(description, "format")) > FORMAT) throw new IOException("it needs a later release");
      Path file = folder.resolve(field(description, "library")).toAbsolutePath();
      byte[] hash = MessageDigest.getInstance("SHA-256").digest(Files.readAllBytes(file));
      String digest = String.format("%064x", new BigInteger(1, hash));
      // The system's loader crashes on a library that is cut short.
      if (!digest.equals(field(description, "library_sha256"))) {
        throw new IOException(file + " is not the library that ferrule.json describes");
      }
      Map<String, CApi> seen = BUILDS.computeIfAbsent(file, unused -> new HashMap<>());
      // The system knows a loaded library by its path, so one that was compiled anew there needs another spelling.
      Path spelling = file.resolveSibling("./".repeat(seen.size()) + file.getFileName());
      return seen.computeIfAbsent(digest, unused -> Native.load(spelling.toString(), CApi.class, options()));
    } catch (IOException | NoSuchAlgorithmException | NumberFormatException | UnsatisfiedLinkError error) {
      String message = "cannot load a folder that `ferrule compile` wrote from '" + folder + "': " + error;
      throw new OrtException(OrtException.NO_SUCH_FILE, message);
    }
  }

  private static Map<String, Object> options() {
    return Platform.isLinux() || Platform.isAndroid()
        ? Map.of(Library.OPTION_STRING_ENCODING, "UTF-8", Library.OPTION_OPEN_FLAGS, RTLD_LAZY)
        : Map.of(Library.OPTION_STRING_ENCODING, "UTF-8");
  }

  /** Java has no JSON reader. These fields come before any text of the model's, and hold only plain characters. */
  private static String field(String description, String name) throws IOException {
    Matcher found = Pattern.compile("\"" + name + "\"\\s*:\\s*\"?([\\w.]+)").matcher(description);
    if (!found.find()) throw new IOException("ferrule.json lacks '" + name + "'");
    return found.group(1);
  }
}
