/* codes = quantize(x, scale, zero_point) */
#include "loops/loop.h"
#include "ops/codes.h"

XPU_FN uint32_t apply(const uint32_t* x) {
  return code(xpu_div_f32(xpu_impl_float(x[1]), xpu_impl_float(x[2])), x[3]);
}

#if !CPU && !IS_UNIFORM(MODE1) && IS_UNIFORM(MODE2) && IS_UNIFORM(MODE3)
#define HAS_APPLY_CHUNK
XPU_FN Chunk apply_chunk(const Chunk* inputs) {
  float scale = xpu_impl_float(element(2, &inputs[2], 0));
  return uniform_codes(&inputs[1], scale, xpu_div_f32(1.0f, scale), element(3, &inputs[3], 0));
}
#endif

#include "loops/kernel.h"
