/* result = source, in another layout */
#include "walks/walk.h"

XPU_FN uint32_t apply(uint32_t source, uint32_t unused, uint32_t also_unused) { return source; }

#include "walks/kernel.h"
