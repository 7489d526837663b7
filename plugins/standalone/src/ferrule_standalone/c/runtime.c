/* All of the host in one unit, so that an archive adds no name to a program but the API's.
 * It includes no header of a C library, and so builds for any system on any other. */
#include "code.h"
#include "system.h"

#include FERRULE_SYSTEM

#include "cpu.c"
#include "text.c"
#include "errors.c"
#include "workers.c"
#include "parcels.c"
#include "model.c"
#include "workspace.c"
#include "feeds.c"
#include "causes.c"
#include "run.c"

#if FERRULE_ORT_API
#include "ort/objects.c"
#include "ort/values.c"
#include "ort/session.c"
#include "ort/binding.c"
#include "ort/table.c"
#endif
