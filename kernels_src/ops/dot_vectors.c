/* result = dot_acc(a, b, c) on vectors of bytes. With PARTIAL, the vectors are parts of longer ones:
 * the result already holds c, and each part adds its sum to it. */
#include "loops/loop.h"
#include "ops/dot4.h"

#define TOTALS 1
#define MERGE ADD_WORDS

XPU_FN Total fold(Total sum, uint32_t a, uint32_t b) {
  sum.first += a * b;
  return sum;
}

#if !CPU
XPU_FN Total fold_chunk(Total sum, const Chunk* a, const Chunk* b) {
  UNROLLED for (int w = 0; w < WIDTH / 4; w++) sum.first = dot4(a->word[w], b->word[w], sum.first);
  return sum;
}
#endif

XPU_FN void finish(const Layout* layout, Place place, Total sum) {
  if (PARTIAL) xpu_atomic_add_u32((XPU_GLOBAL uint32_t*)place.address[0], sum.first);
  else store(0, place.address[0], sum.first + value_at(3, layout, place, 0));
}

#include "loops/kernel.h"
