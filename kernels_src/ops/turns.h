/* The steps of xpu/reference/rotary.py. */
#include "xpu/math.h"

typedef struct { float cosine, sine; } Turn;

XPU_FN Turn turn_of(uint32_t position, uint32_t frequency) {
  const float angle = (float)(int32_t)position * xpu_impl_float(frequency);
  const Turn turn = {xpu_impl_cos(angle), xpu_impl_sin(angle)};
  return turn;
}

XPU_FN void turn_pair(Turn turn, uint32_t* first, uint32_t* second) {
  const float a = xpu_impl_float(*first), b = xpu_impl_float(*second);
  *first = xpu_impl_bits(a * turn.cosine - b * turn.sine);
  *second = xpu_impl_bits(b * turn.cosine + a * turn.sine);
}
