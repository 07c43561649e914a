/* The scale of a range (operands 1 and 2), or its zero point if the result is 8 bits wide. */
#include "loops/loop.h"
#include "ops/range.h"

XPU_FN uint32_t apply(const uint32_t* x) {
  Total range = {x[1], x[2]};
  float scale = scale_of(range);
  return TYPE0 == UINT8 ? zero_point_of(range, scale) : xpu_impl_bits(scale);
}

#include "loops/kernel.h"
