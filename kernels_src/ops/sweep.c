/* Goes over the floats whose bits are operand 1 plus operand 2, for xpu/verification/sweeps.py. It
 * gives a checksum of FUNCTION's results, or their largest error against EXACT. */
#include "loops/loop.h"
#include "ops/activations.h"

#define TOTALS 1

#ifdef EXACT
#include "ops/float64_series.h"
#define MERGE MAX_WORD

XPU_FN Total fold(Total most, uint32_t start, uint32_t offset) {
  const float x = xpu_impl_float(start + offset);
  const double got = within(FUNCTION(x), 0x1p128), exact = within(EXACT(x), 0x1p128);
  const double size = exact < 0 ? -exact : exact;
  const double binade = xpu_impl_double(xpu_impl_bits64(size < 0x1p-126 ? 0x1p-126 : size) >> 52 << 52);
  const double unit = IN_ULPS ? binade * 0x1p-23 : size > 1 ? size : 1;
  const uint32_t error = xpu_impl_bits((float)((got - exact) / unit)) & 0x7FFFFFFFu;
  most.first = max_u32(most.first, got != got && exact != exact ? 0 : error);
  return most;
}
#else
#define MERGE ADD_WORDS

XPU_FN Total fold(Total sum, uint32_t start, uint32_t offset) {
  const uint32_t x = start + offset, y = encoded(FLOAT32, xpu_impl_bits(FUNCTION(xpu_impl_float(x))));
  sum.first += (y ^ y >> 16) * (2 * x + 1);
  return sum;
}
#endif

#if !CPU /* Operand 1 is the same all along a row, so rows are not read in chunks. */
XPU_FN Total fold_chunk(Total total, const Chunk* starts, const Chunk* offsets) { return total; }
#endif

XPU_FN void finish(const Layout* layout, Place place, Total total) { store_bits(0, place.address[0], total.first); }

#include "loops/kernel.h"
