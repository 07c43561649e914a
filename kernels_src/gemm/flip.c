/* result = source ^ mask, in another layout */
#include "loops/loop.h"

XPU_FN uint32_t apply(const uint32_t* x) { return x[1] ^ x[2]; }

#include "loops/kernel.h"
