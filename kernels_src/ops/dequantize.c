/* x = dequantize(codes, scale, zero_point) */
#include "walks/walk.h"

XPU_FN uint32_t apply(uint32_t code, uint32_t scale, uint32_t zero_point) {
  return xpu_impl_bits((float)(int32_t)(code - zero_point) * xpu_impl_float(scale));
}

#include "walks/kernel.h"
