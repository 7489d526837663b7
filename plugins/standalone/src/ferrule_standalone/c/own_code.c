/* An object of its own, so that a program which links several archives gets only the first one's. */
#include "code.h"

const FerruleCode *FERRULE_CODE(void);

const FerruleCode *ferrule_own_code(void) { return FERRULE_CODE(); }
