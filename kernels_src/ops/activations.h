/* The activations of xpu/reference/elementary.py. A NaN that they give has yet to be made quiet. */
#include "xpu/math.h"

/* x * sigmoid(z), where z falls with x, so that the product is 0 long before x is -256. */
XPU_FN float gated(float x, float z) {
  const float t = xpu_impl_exp_of_negative(-xpu_abs_f32(z));
  return xpu_impl_at_least(x, -256.0f) * (z < 0.0f ? t : 1.0f) * xpu_impl_reciprocal(1.0f + t);
}

XPU_FN float tanh_f32(float x) { return xpu_impl_tanh(x); }
XPU_FN float sigmoid_f32(float x) { return gated(1.0f, x); }
XPU_FN float silu_f32(float x) { return gated(x, x); }
XPU_FN float gelu_tanh_f32(float x) {
  return gated(x, x * xpu_impl_fma(x * x, 0.071354814f, 1.5957692f));
}

/* x, or -0 if x is negative. A NaN may be lost. It compares bits, because LLVM 15 compiles
 * `x < 0 ? -0.0f : x` so that +0 gives -0 too. */
XPU_FN float positive_part(float x) {
#if defined(XPU_IMPL_CUDA) && __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, 0f80000000;" : "+f"(x));
  return x;
#else
  return xpu_impl_float(xpu_impl_bits(x) < 0x80000000u ? xpu_impl_bits(x) : 0x80000000u);
#endif
}

/* max(x, 0) - |x| * Phi(-|x|), where a polynomial gives log2(Phi(-|x|)) */
XPU_FN float gelu_f32(float x) {
  const float a = xpu_impl_at_most(xpu_abs_f32(x), 16.0f);
  const float p = XPU_IMPL_DEGREE6(a, -1.0116578e-06f, 4.4174998e-05f, -0.0007985092f, 0.00806327f,
                                   -0.05325429f, -0.45896626f, -1.1511225f);
  return xpu_impl_fma(-a, xpu_impl_exp2_of_negative(xpu_impl_fma(p, a, -1.0f)), positive_part(x));
}

/* gelu_f32 for a 16-bit x, whose result is then rounded to the same type.
 *
 * Hopper's approximate exp2 nearly halves the steps. There `a` is |x| times a scale, and the
 * polynomial is that of gelu_f32 rescaled. With most scales, a few inputs would round the other
 * way. A search found these, with which none does. tests/gpu/test_activations.py checks each. */
#if __CUDA_ARCH__ == 900
XPU_FN float gelu_by_ex2(float x, float a, float exponent) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
  return xpu_impl_fma(-a, exponent, positive_part(x));
}

XPU_FN float gelu_float16(float x) {
  const float a = __saturatef(xpu_abs_f32(x) * 0.13570389f);
  const float p = XPU_IMPL_DEGREE6(a, -1.1936789f, 7.0733104f, -17.350758f, 23.776175f, -21.309717f,
                                   -24.92276f, -8.482605f);
  return gelu_by_ex2(x, a, xpu_impl_fma(p, a, 1.881466f));
}

XPU_FN float gelu_bfloat16(float x) {
  const float a = __saturatef(xpu_abs_f32(x) * 0x1p-12f);
  const float p = XPU_IMPL_DEGREE6(a, -1.9568308e+19f, 2.0861053e+17f, -9.2061846e+14f,
                                   2.2696087e+12f, -3.659607e+09f, -7.700176e+06f, -4714.9976f);
  return gelu_by_ex2(x, a, xpu_impl_fma(p, a, 11.0f));
}
#else
XPU_FN float gelu_float16(float x) { return gelu_f32(x); }
XPU_FN float gelu_bfloat16(float x) { return gelu_f32(x); }
#endif
