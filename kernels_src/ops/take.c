/* result = table[index] as bits, or `fill` for an index that is out of range */
#include "loops/loop.h"

XPU_FN uint32_t apply(const uint32_t* x) {
  const uint32_t index = x[2], rows = x[3], fill = x[4];
  return ((int32_t)index < 0 ? ~index : index) < rows ? x[1] : fill;
}

#include "loops/kernel.h"
