/* Two scores as one word of a 16-bit result. */
enum { OUT_SIZE = TYPE0 == FLOAT16 || TYPE0 == BFLOAT16 ? 2 : 4 };

XPU_FN uint32_t encoded_pair(uint32_t low, uint32_t high) {
#if __CUDA_ARCH__ >= 800 /* The conversion turns every NaN into 0x7FFF, and nothing else lies above the quiet one. */
  const float x = xpu_impl_float(low), y = xpu_impl_float(high);
  uint32_t both;
  if (TYPE0 == FLOAT16) asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(both) : "f"(x), "f"(y));
  else asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(both) : "f"(x), "f"(y));
  return __vmins2(both, TYPE0 == FLOAT16 ? 0x7E007E00 : 0x7FC07FC0);
#else
  return encoded(TYPE0, low) | encoded(TYPE0, high) << 16;
#endif
}
