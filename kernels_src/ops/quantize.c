/* codes = quantize(x, scale, zero_point) */
#include "walks/walk.h"
#include "ops/codes.h"

XPU_FN uint32_t apply(uint32_t x, uint32_t scale, uint32_t zero_point) {
  return code(xpu_div_f32(xpu_impl_float(x), xpu_impl_float(scale)), zero_point);
}

#if !SIMD && !IS_UNIFORM(MODE1) && IS_UNIFORM(MODE2) && IS_UNIFORM(MODE3)
#define HAS_APPLY_CHUNK
XPU_FN Chunk apply_chunk(const Chunk* x, const Chunk* scales, const Chunk* zero_points) {
  float scale = xpu_impl_float(element(2, scales, 0));
  return uniform_codes(x, scale, xpu_div_f32(1.0f, scale), element(3, zero_points, 0));
}
#endif

#include "walks/kernel.h"
