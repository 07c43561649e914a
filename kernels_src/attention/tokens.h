/* From a token's floats to its codes and terms, as in xpu/reference/attending.py. */
#if HAS_ROPE
#include "attention/cos_sin.h"

/* One half of what ops/rope.h does to a pair. On a GPU, the sum's fma gives the sign for free. */
XPU_FN float rope_element(float own, float partner, float cosine, float sine, int is_second) {
  if (CPU) return own * cosine + partner * (is_second ? sine : -sine);
  return xpu_impl_fma(partner * sine, is_second ? 1.0f : -1.0f, own * cosine);
}

XPU_FN XPU_GLOBAL const CosSin* cos_sin_of(const Attention* p, Head head, uint32_t token) {
  const uint32_t row = PAGED ? token : min_u32(token - head.start, p->params->num_keys - 1);
  return (XPU_GLOBAL const CosSin*)p->base[COS_SIN] + cos_sin_row(row);
}
#endif

XPU_FN float sign_of(int element) { return ROTATION_SIGNS >> element & 1 ? -1.0f : 1.0f; }

/* Magnitudes are compared as bits, among which a NaN is the largest. */
XPU_FN uint32_t magnitude_of(float x) { return xpu_impl_bits(x) & 0x7FFFFFFFu; }
XPU_FN int is_faulty(uint32_t absmax) { return absmax >= xpu_impl_bits(LARGEST); }

/* It has 16 significant bits, so that its product with WHOLE is exact. */
XPU_FN float scale_of(uint32_t absmax) {
  const uint32_t smallest = xpu_impl_bits(1.0f / LARGEST);
  const float range = is_faulty(absmax) ? 1.0f : xpu_impl_float(max_u32(absmax, smallest));
  return xpu_impl_float(xpu_impl_bits(range * 0x1.020408p-7f) & 0xFFFFFF00u);
}

XPU_FN float inverse_scale_of(uint32_t absmax) {
  const float scale = scale_of(absmax);
#if __CUDA_ARCH__ == 900
  /* A division would branch, for a range that no scale is in. With 16 significant bits, one of
   * Newton's steps takes any guess within an ulp to the nearest float. */
  float guess;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(guess) : "f"(scale));
  return xpu_impl_fma(guess, xpu_impl_fma(-scale, guess, 1.0f), guess);
#else
  return xpu_div_f32(1.0f, scale);
#endif
}

/* In the lowest byte. A faulty token's codes never reach a result. */
XPU_FN uint32_t quantized(float x, float inverse_scale) {
  return xpu_impl_bits(xpu_impl_fma(x, inverse_scale, WHOLE));
}

XPU_FN float query_scale_of(const Params* params, uint32_t absmax) {
  const float scale = scale_of(absmax) * (xpu_impl_float(params->scale) * (LOG2_E / 16));
  return !is_faulty(absmax) && xpu_abs_f32(scale) < LARGEST ? scale : NOT_A_NUMBER;
}

/* What a row's dots become scores with. A faulty row has a NaN for its scale, and no shift. */
typedef struct { float scale, shift; } QueryTerms;

/* `anchor_dot` is the product of the query and the anchor, if the kernel needs a shift. */
XPU_FN QueryTerms query_terms_of(const Params* params, uint32_t absmax, float anchor_dot) {
  QueryTerms terms = {query_scale_of(params, absmax), 0.0f};
  if (!NEEDS_SHIFT) return terms;
  const float shift = anchor_dot * (xpu_impl_float(params->scale) * LOG2_E);
  if (!(xpu_abs_f32(shift) < LARGEST)) terms.scale = NOT_A_NUMBER;
  if (terms.scale == terms.scale) terms.shift = shift;
  return terms;
}

/* One piece's share of an `anchor_dot`. The pieces' shares are added in pairs. */
XPU_FN float piece_dot(const float* query, const float* anchor) {
  float sum = 0.0f;
  UNROLLED for (int i = 0; i < 16; i++) sum = xpu_impl_fma(query[i], anchor[i], sum);
  return sum;
}

XPU_FN float log2_of(float x) {
  const uint32_t bits = xpu_impl_bits(x);
  const float fraction = xpu_impl_float((bits & 0x7FFFFFu) | xpu_impl_bits(1.0f)) - 1.0f;
  const float parabola = fraction * (1.0f - fraction);
  const float slope = xpu_impl_fma(fraction, -10.0f / 64, 27.0f / 64);
  return xpu_impl_fma(parabola, slope, fraction) + (float)((int32_t)(bits >> 23) - 127);
}

XPU_FN float value_log_of(uint32_t key_absmax, uint32_t value_absmax) {
  return is_faulty(max_u32(key_absmax, value_absmax)) ? INFINITE : log2_of(scale_of(value_absmax));
}

/* The anchor is the key that is taken off all of a head's keys. A cache keeps it in float32.
 * Once the new tokens are in the cache, this address also serves a sequence that they begin. */
XPU_FN Bytes cached_anchor_address(const Attention* p, Head head) {
  return anchor_address(p, head, (max_u32(head.begin, 1) - 1) / BLOCK);
}
