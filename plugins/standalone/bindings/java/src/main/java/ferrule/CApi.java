package ferrule;

import com.sun.jna.Library;
import com.sun.jna.Pointer;
import com.sun.jna.ptr.PointerByReference;
import java.nio.ByteBuffer;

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
}
