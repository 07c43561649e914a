/* Merges the range of x (operand 1) into operands 0 and 3, which hold the two words of a range. */
#include "loops/loop.h"
#include "ops/range.h"

XPU_FN void finish(const Layout* layout, Place place, Total range) {
  xpu_impl_atomic_max_u32((XPU_GLOBAL uint32_t*)place.address[0], range.first);
  if (SHIFTED) xpu_impl_atomic_max_u32((XPU_GLOBAL uint32_t*)place.address[3], range.second);
}

#include "loops/kernel.h"
