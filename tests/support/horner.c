/* result = ((a x + b) x + c) x + d, a map of six operands */
#include "loops/loop.h"

XPU_FN uint32_t apply(const uint32_t* x) {
  float y = xpu_impl_float(x[2]);
  UNROLLED for (int k = 3; k < OPERANDS; k++) y = y * xpu_impl_float(x[1]) + xpu_impl_float(x[k]);
  return xpu_impl_bits(y);
}

#include "loops/kernel.h"
