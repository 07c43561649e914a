/* result = the pairwise sum of a row of floats */
#include "loops/loop.h"

XPU_FN float term(const uint32_t* x) { return xpu_impl_float(x[1]); }

#include "loops/sum.h"
