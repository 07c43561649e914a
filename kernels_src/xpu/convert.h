/* Saturating float to 8-bit conversion: round to nearest even, NaN to 0. */

#if !XPU_IMPL_CVT
/* Floats next to 1.5 * 2^23 are 1 apart, so adding it leaves the rounded integer in the low bits.
 * OpenCL's convert_char_sat_rte is slower on CPUs, and drivers disagree on its result for NaN. */
XPU_FN int32_t xpu_impl_round_within(float x, float lowest, float highest) {
  x = x == x ? x : 0.0f;
  x = x > lowest ? x : lowest;
  x = x < highest ? x : highest;
  return (int32_t)xpu_impl_bits(x + 0x1.8p23f) - (int32_t)xpu_impl_bits(0x1.8p23f);
}
XPU_FN int32_t xpu_impl_round_i8(float x) { return xpu_impl_round_within(x, -128.0f, 127.0f); }
XPU_FN int32_t xpu_impl_round_u8(float x) { return xpu_impl_round_within(x, 0.0f, 255.0f); }
XPU_FN int32_t xpu_impl_round_i16(float x) { return xpu_impl_round_within(x, -32768.0f, 32767.0f); }
#endif

XPU_FN uint32_t xpu_impl_word(uint8_t x, uint8_t y, uint8_t z, uint8_t w) {
  return (uint32_t)x | (uint32_t)y << 8 | (uint32_t)z << 16 | (uint32_t)w << 24;
}

XPU_FN int8_t xpu_float_to_int8_rn(float x) { return (int8_t)xpu_impl_round_i8(x); }
XPU_FN uint8_t xpu_float_to_uint8_rn(float x) { return (uint8_t)xpu_impl_round_u8(x); }

/* Four conversions packed into a word, x in the lowest byte. */
XPU_FN int32_t xpu_float4_to_int8x4_rn(float x, float y, float z, float w) {
  return (int32_t)xpu_impl_word(xpu_float_to_int8_rn(x), xpu_float_to_int8_rn(y),
                                xpu_float_to_int8_rn(z), xpu_float_to_int8_rn(w));
}
XPU_FN uint32_t xpu_float4_to_uint8x4_rn(float x, float y, float z, float w) {
  return xpu_impl_word(xpu_float_to_uint8_rn(x), xpu_float_to_uint8_rn(y),
                       xpu_float_to_uint8_rn(z), xpu_float_to_uint8_rn(w));
}
