/* result = dot_acc(a, b, c) on packed words */
#include "walks/walk.h"
#include "ops/dot4.h"

XPU_FN uint32_t apply(uint32_t a, uint32_t b, uint32_t c) { return dot4(a, b, c); }

#include "walks/kernel.h"
