/* result = table[index], as bits */
#include "loops/loop.h"

XPU_FN uint32_t apply(const uint32_t* x) { return x[1]; }

#include "loops/kernel.h"
