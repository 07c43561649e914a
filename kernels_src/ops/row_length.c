/* A query's term in search, from its sum of squared codes (operand 1) and its scale (2). */
#include "loops/loop.h"
#include "ops/lengths.h"

XPU_FN uint32_t apply(const uint32_t* x) { return INVERSE ? inverse_length(x[1], x[2]) : squared_length(x[1], x[2]); }

#include "loops/kernel.h"
