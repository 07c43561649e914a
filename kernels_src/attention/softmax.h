/* The float steps of xpu/reference/attending.py. Scores are in log2 units. */
#if SOFTCAP
#include "xpu/math.h"
#endif

enum { BLOCK = 64 }; /* tokens */
enum { RUN = 8 };    /* blocks */
enum { LOWEST_LEVEL = -(1 << 13) };

#define INFINITE xpu_impl_float(0x7F800000u)
#define NOT_A_NUMBER xpu_impl_float(0x7FC00000u)
#define LOG2_E 0x1.715476p0f
#define LARGEST 0x1p40f
#define SCORE_LIMIT 0x1p17f
#define SINK_LIMIT 112.0f
/* Floats near this one are 1 apart, so their low bits are an integer from -2^22 to 2^22. */
#define WHOLE 0x1.8p23f
#define WHOLE_BITS 0x4B400000

/* `dot` has the key's scale in it. A soft cap needs the whole score, so it gets back the `shift`
 * that left with the anchor. SOFTCAP and its inverse are the bits of floats. */
XPU_FN float score_of(float dot, float query_scale, float shift, float value_log) {
#if SOFTCAP
  const float ratio = xpu_impl_fma(dot, query_scale, shift) * xpu_impl_float(SOFTCAP_INVERSE);
  return xpu_impl_fma(xpu_impl_tanh(ratio), xpu_impl_float(SOFTCAP), value_log);
#else
  return xpu_impl_fma(dot, query_scale, value_log);
#endif
}

XPU_FN float biased(float score, float bias) {
  const float log2_bias = bias * LOG2_E, sum = score + log2_bias;
  if (log2_bias == -INFINITE) return log2_bias;
  return sum == sum ? sum : INFINITE;
}

/* 2^(n / 256 - 127), for the n in the lowest 16 bits. */
XPU_FN float power(uint32_t n) {
#if XPU_DOT4 == XPU_DOT4_DP4A /* The dots pick out the lowest byte for nothing. */
  const uint32_t slope = xpu_dot_acc_uu(n, 44, 65536 - 44 * 256);
#if __CUDA_ARCH__ == 900 /* A separate add schedules better here. On Ampere it would spill. */
  uint32_t bend;
  asm("dp2a.lo.s32.u32 %0, %1, %2, 0;" : "=r"(bend) : "r"(slope), "r"(n));
  return xpu_impl_float((n << 15) + bend);
#else
  uint32_t bits = n << 15;
  asm("dp2a.lo.s32.u32 %0, %1, %2, %0;" : "+r"(bits) : "r"(slope), "r"(n));
  return xpu_impl_float(bits);
#endif
#else
  const int32_t fraction = n % 256;
  return xpu_impl_float((n << 15) + fraction * (44 * fraction - 44 * 256));
#endif
}

/* 2^(16 levels), for levels that are not positive. */
XPU_FN float rescaling(int32_t levels) {
  return xpu_impl_float(levels > -8 ? (127 + 16 * levels) << 23 : 0);
}

/* What a row's highest score in a block means for that block. */
typedef struct {
  float offset;  /* for `weight_of` */
  float scale;   /* of the block's sums */
  int32_t level; /* of the run's sums from now on */
} Scaling;

/* A weight's exponent is rounded by adding it to a float whose last bit is 1/256. NVIDIA's fma can
 * also stop at 0, so there the same bits come one step sooner, as those of a denormal. */
#ifdef XPU_IMPL_CUDA
#define OFFSET_UNIT 0x1p-145f
#define OFFSET_ZERO 0.0f
XPU_FN float weight_of(float score, float offset) {
  asm("fma.rn.sat.f32 %0, %0, 0f00000100, %1;" : "+f"(score) : "f"(offset));
  return power(xpu_impl_bits(score));
}
#else
#define OFFSET_UNIT 0x1p-4f
#define OFFSET_ZERO 0x1p15f
XPU_FN float weight_of(float score, float offset) {
  return power(xpu_impl_bits(xpu_impl_max(score + offset, 0x1p15f)));
}
#endif

/* A block's `top` is a row's highest score in sixteenths. This gives WHOLE + top. */
XPU_FN float rounded_top(float clamped_score) { return xpu_impl_fma(clamped_score, 16.0f, WHOLE); }
XPU_FN int32_t top_of(float rounded) { return (int32_t)xpu_impl_bits(rounded) - WHOLE_BITS; }

XPU_FN int32_t level_after(int32_t top, int32_t level) {
  const int32_t own_level = (top + 255) >> 8;
  return own_level > level ? own_level : level;
}

/* The exponent 127 + (127 - top) / 16, exactly. */
XPU_FN float offset_of(float rounded) {
  return xpu_impl_fma(rounded, -OFFSET_UNIT, (WHOLE + 127 * 17) * OFFSET_UNIT + OFFSET_ZERO);
}

/* The n whose power is the scale of a block's sums. */
XPU_FN int32_t scale_steps(int32_t top, int32_t level) {
  const int32_t n = 16 * (top - 256 * level) + 127 * 256;
  return n > 0 ? n : 0;
}

XPU_FN Scaling scaling_of(float max_score, int32_t level) {
  const float clamped = xpu_impl_min(xpu_impl_max(max_score, -SCORE_LIMIT), SCORE_LIMIT);
  const float rounded = rounded_top(clamped);
  Scaling scaling;
  scaling.offset = offset_of(rounded);
  scaling.level = level_after(top_of(rounded), level);
  const int32_t n = scale_steps(top_of(rounded), scaling.level);
  scaling.scale = power(max_score > SCORE_LIMIT ? 0xFF80 /* gives NaN */ : n);
  return scaling;
}

/* The nearest integer, in the lowest byte. */
XPU_FN uint32_t code_of(float weight) { return xpu_impl_bits(weight + WHOLE); }

/* Two runs' sums are added with these factors. */
typedef struct {
  float earlier, later;
  int32_t level;
} Join;

XPU_FN Join join_of(int32_t earlier, int32_t later) {
  const int32_t level = earlier > later ? earlier : later;
  const Join join = {rescaling(earlier - level), rescaling(later - level), level};
  return join;
}

XPU_FN float joined(Join join, float earlier, float later) {
  return xpu_impl_fma(later, join.later, earlier * join.earlier);
}

/* A faulty query has a NaN for its scale. It gets the scores of a zero, and the NaN at the end. */
XPU_FN float finite_scale(float query_scale) {
  return query_scale == query_scale ? query_scale : 0.0f;
}

XPU_FN float with_fault(float weight, float query_scale) {
  return weight == 0.0f ? weight : weight + (query_scale - query_scale);
}

/* In the units of sums at this level. */
XPU_FN float sink_weight(float sink_score, int32_t level) {
  const float exponent = sink_score - (float)(16 * level);
  const float clamped = xpu_impl_min(xpu_impl_max(exponent, -SINK_LIMIT), SINK_LIMIT);
  const uint32_t steps = xpu_impl_bits(xpu_impl_fma(clamped, 256.0f, WHOLE)) - WHOLE_BITS;
  return sink_score == sink_score ? power(steps + 127 * 16 + 127 * 256) : NOT_A_NUMBER;
}

XPU_FN float inverse_of(float weight) { return weight == 0.0f ? 0.0f : xpu_div_f32(1.0f, weight); }

XPU_FN uint32_t mean_of(float value, float inverse_weight) {
  return xpu_impl_bits(xpu_impl_fma(value, inverse_weight, 0.0f));
}
