/* From a token's floats to its codes and terms, as in xpu/reference/attending.py. */

XPU_FN float sign_of(int element) { return ROTATION_SIGNS >> element & 1 ? -1.0f : 1.0f; }

/* Magnitudes are compared as bits, among which a NaN is the largest. */
XPU_FN uint32_t magnitude_of(float x) { return xpu_impl_bits(x) & 0x7FFFFFFFu; }
XPU_FN int is_faulty(uint32_t peak) { return peak >= xpu_impl_bits(LARGEST); }

/* It has 16 significant bits, so that its product with WHOLE is exact. */
XPU_FN float scale_of(uint32_t peak) {
  const float top = is_faulty(peak) ? 1.0f : xpu_impl_float(max_u32(peak, xpu_impl_bits(1.0f / LARGEST)));
  return xpu_impl_float(xpu_impl_bits(top * 0x1.020408p-7f) & 0xFFFFFF00u);
}

XPU_FN float inverse_scale_of(uint32_t peak) { return xpu_div_f32(1.0f, scale_of(peak)); }

/* In the lowest byte. A faulty token's codes never reach a result. */
XPU_FN uint32_t quantized(float x, float inverse) { return xpu_impl_bits(xpu_impl_fma(x, inverse, WHOLE)); }

XPU_FN float query_scale_of(const Params* params, uint32_t peak) {
  const float scale = scale_of(peak) * (xpu_impl_float(params->scale) * (LOG2_E / 16));
  return !is_faulty(peak) && xpu_abs_f32(scale) < LARGEST ? scale : NOT_A_NUMBER;
}

XPU_FN float log2_of(float x) {
  const float fraction = xpu_impl_float((xpu_impl_bits(x) & 0x7FFFFFu) | xpu_impl_bits(1.0f)) - 1.0f;
  const float bent = xpu_impl_fma(fraction * (1.0f - fraction), xpu_impl_fma(fraction, -10.0f / 64, 27.0f / 64), fraction);
  return bent + (float)((int32_t)(xpu_impl_bits(x) >> 23) - 127);
}

XPU_FN float value_log_of(uint32_t key_peak, uint32_t value_peak) {
  return is_faulty(max_u32(key_peak, value_peak)) ? INFINITE : log2_of(scale_of(value_peak));
}

/* Where the key lies that is taken off all of a head's, and whether that is in k or kept as float32. */
XPU_FN int has_kept_anchor(Head head) { return CACHED && head.begin; }
XPU_FN Bytes anchor_address(const Attention* p, Head head) {
  return has_kept_anchor(head) ? address(p, ANCHOR, head.batch, head.head, 0) : token_address(p, K, head, 0);
}
