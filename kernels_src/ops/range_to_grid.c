/* The scale of a range (operands 1 and 2), or its zero point if the result is 8 bits wide. */
#include "walks/walk.h"
#include "ops/range.h"

XPU_FN uint32_t apply(uint32_t first, uint32_t second, uint32_t unused) {
  Total range = {first, second};
  float scale = scale_of(range);
  return TYPE0 == UINT8 ? zero_point_of(range, scale) : xpu_impl_bits(scale);
}

#include "walks/kernel.h"
