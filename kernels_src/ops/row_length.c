/* A search term from a row's sum of squared codes (operand 1) and its scale (2): with INVERSE, one
 * over the length of its codes, and else its squared length. */
#include "loops/loop.h"

XPU_FN uint32_t apply(const uint32_t* x) {
  const uint32_t squares = x[1], scale_bits = x[2];
  float n = (float)(int32_t)squares, scale = xpu_impl_float(scale_bits);
  if (!INVERSE) return xpu_impl_bits(n * (scale * scale));
  return scale != scale ? scale_bits : squares ? xpu_impl_bits(xpu_div_f32(1.0f, xpu_sqrt_f32(n))) : 0;
}

#include "loops/kernel.h"
