/* The ops that follow a linear, in its epilogue. A score is rounded to ROUNDING, as it would be in memory.
 * It then goes through any ACTIVATION, which rounds again, and meets the operand OTHER in any OPERATOR. */
#ifdef ACTIVATION
#include "ops/activations.h"
#endif

#ifdef OPERATOR
#define COMBINES 1
#else
#define COMBINES 0
#define OPERATOR +
#define TYPE7 UNUSED
#endif

#ifdef ROUNDING
#define HAS_TAIL 1
#else
#define HAS_TAIL 0
#define ROUNDING FLOAT32
#endif

XPU_FN uint32_t rounded(uint32_t value) { return ROUNDING == FLOAT32 ? value : decoded(ROUNDING, encoded(ROUNDING, value)); }

/* The value is rounded already. */
XPU_FN uint32_t through_tail(uint32_t value, uint32_t other) {
#ifdef ACTIVATION
  value = xpu_impl_bits(ACTIVATION(xpu_impl_float(value)));
  if (COMBINES) value = rounded(value);
#endif
  return COMBINES ? xpu_impl_bits(xpu_impl_float(value) OPERATOR xpu_impl_float(other)) : value;
}

/* It may be the very element that the result replaces, so only the thread that stores that one reads it. */
XPU_FN uint32_t other_at(const Gemm* p, uint32_t batch, uint32_t row, uint32_t column) {
  return COMBINES ? decoded(TYPE7, read_element(TYPE7, address(p, OTHER, batch, row, column))) : 0;
}
