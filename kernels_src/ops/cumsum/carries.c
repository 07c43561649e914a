/* Turns the totals of each row's blocks (operand 0) into what each block has to add, in place. */
#include "ops/cumsum/sums.h"

KERNEL(Layout layout) {
  const Pointers pointers = POINTERS;
  uint32_t batch = CPU ? layout.batch : 1, row = (uint32_t)xpu_global_id(0) * batch;
  for (uint32_t end = min_u32(row + batch, layout.size); row < end; row++) {
    Bytes p = locate(&layout, pointers, row).address[0];
    Sum carry = NOTHING;
    for (uint32_t block = 0; block < layout.length; block++, p += layout.step[0]) {
      Sum total = *(XPU_GLOBAL Sum*)p;
      *(XPU_GLOBAL Sum*)p = carry;
      ADD(carry, total);
    }
  }
}
