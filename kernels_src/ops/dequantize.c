/* x = dequantize(codes, scale, zero_point) */
#include "loops/loop.h"

XPU_FN uint32_t apply(const uint32_t* x) {
  const uint32_t code = x[1], scale = x[2], zero_point = x[3];
  return xpu_impl_bits((float)(int32_t)(code - zero_point) * xpu_impl_float(scale));
}

#include "loops/kernel.h"
