/* result = dot_acc(a, b, c) on packed words */
#include "loops/loop.h"
#include "ops/dot4.h"

XPU_FN uint32_t apply(const uint32_t* x) { return dot4(x[1], x[2], x[3]); }

#include "loops/kernel.h"
