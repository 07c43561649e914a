/* Elements in memory. Whatever its type, a value travels as one 32-bit word. A float is widened or
 * rounded to float32, and an integer is widened. */
#include "xpu/core.h"

enum { INT8, UINT8, UINT16, WORD, FLOAT16, BFLOAT16, FLOAT32, FLOAT64, INT64, UINT64 };

typedef XPU_GLOBAL uint8_t* Bytes;
#ifdef XPU_IMPL_OPENCL
typedef uint2 Words2;
typedef uint4 Words4;
#else
typedef struct alignas(8) { uint32_t x, y; } Words2;
typedef struct alignas(16) { uint32_t x, y, z, w; } Words4;
#endif

#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1") /* NVRTC 13.0 does not know "nounroll". */
/* On a CPU, a result may be one of the inputs itself, but never overlaps one in any other way. */
#define VECTORISED \
  _Pragma("clang loop vectorize(assume_safety) vectorize_width(16) interleave_count(1)")
/* This takes four vectors at a time, which suits long chains of dependent steps. The loop's count
 * should be a multiple of 64. */
#define INTERLEAVED \
  _Pragma("clang loop vectorize(assume_safety) vectorize_width(16) interleave_count(4)")

#ifdef XPU_IMPL_CPU
#define CPU 1
/* On Zen 4, prefetching into L1 makes a search of one query take a third longer. */
XPU_FN void prefetch_l2(const void* p) { __builtin_prefetch(p, 0, 2); }
#else
#define CPU 0
#endif
#ifdef XPU_IMPL_CUDA
XPU_FN void prefetch_l2(const void* p) { asm volatile("prefetch.global.L2 [%0];" :: "l"(p)); }
#endif

XPU_FN uint32_t min_u32(uint32_t a, uint32_t b) { return a < b ? a : b; }
XPU_FN uint32_t max_u32(uint32_t a, uint32_t b) { return a > b ? a : b; }
XPU_FN uint32_t cdiv(uint32_t extent, uint32_t piece) { return (extent + piece - 1) / piece; }

XPU_FN int element_size(int type) {
  if (type == INT8 || type == UINT8) return 1;
  if (type == UINT16 || type == FLOAT16 || type == BFLOAT16) return 2;
  return type >= FLOAT64 ? 8 : 4;
}

#if HAS_FLOAT64
XPU_FN uint32_t load_float64(Bytes p) { return xpu_impl_bits((float)*(XPU_GLOBAL double*)p); }
#else
/* Rounds a float64 to float32 with integers, for GPUs that have no double precision. */
XPU_FN uint32_t load_float64(Bytes p) {
  uint64_t bits = *(XPU_GLOBAL uint64_t*)p;
  uint32_t sign = (uint32_t)(bits >> 32) & 0x80000000u;
  int32_t exponent = (int32_t)(bits >> 52 & 0x7FF) - (1023 - 127);
  uint64_t unit = (uint64_t)1 << 52;
  uint64_t fraction = bits & (unit - 1);
  if (exponent >= 255) return sign | (exponent == 1151 && fraction ? 0x7FC00000u : 0x7F800000u);
  uint32_t dropped = exponent > 0 ? 29 : min_u32(30 - exponent, 63);
  uint64_t significand = unit | fraction;
  significand += ((uint64_t)1 << (dropped - 1)) - 1 + (significand >> dropped & 1);
  return sign | (((exponent > 0 ? exponent - 1 : 0) << 23) + (uint32_t)(significand >> dropped));
}
#endif

/* An int64 index is read as the nearest int32. */
XPU_FN uint32_t load_index64(Bytes p) {
  int64_t index = *(XPU_GLOBAL int64_t*)p;
  if (index == (int32_t)index) return (uint32_t)index;
  return index < 0 ? 0x80000000u : 0x7FFFFFFFu;
}

/* An element's stored bits, in the low end of a word. One of 8 bytes is narrowed to fit. */
XPU_FN uint32_t read_element(int type, Bytes p) {
  if (element_size(type) == 1) return *p;
  if (element_size(type) == 2) return *(XPU_GLOBAL uint16_t*)p;
  if (type == INT64) return load_index64(p);
  return element_size(type) == 4 ? *(XPU_GLOBAL uint32_t*)p : load_float64(p);
}

XPU_FN void write_element(int type, Bytes p, uint32_t bits) {
  if (element_size(type) == 1) *p = (uint8_t)bits;
  else if (element_size(type) == 2) *(XPU_GLOBAL uint16_t*)p = (uint16_t)bits;
  else *(XPU_GLOBAL uint32_t*)p = bits;
}

XPU_FN uint32_t decoded(int type, uint32_t bits) {
  if (type == INT8) return (uint32_t)(int32_t)(int8_t)bits;
  if (type == FLOAT16) return xpu_impl_bits(xpu_float16_to_float((uint16_t)bits));
  if (type == BFLOAT16) return xpu_impl_bits(xpu_bfloat16_to_float((uint16_t)bits));
  return bits;
}

XPU_FN uint32_t encoded(int type, uint32_t value) {
  if (type == FLOAT16) return xpu_float_to_float16_rn(xpu_impl_float(value));
  if (type == BFLOAT16) return xpu_float_to_bfloat16_rn(xpu_impl_float(value));
  if (type == FLOAT32) return xpu_impl_bits(xpu_impl_quiet(xpu_impl_float(value)));
  return element_size(type) == 1 ? value & 0xFFu : value;
}

/* Two 16-bit elements as a word. Hopper narrows both at once, and its NaN is 0x7FFF. */
XPU_FN uint32_t encoded_pair(int type, uint32_t low, uint32_t high) {
#if __CUDA_ARCH__ >= 900 && XPU_IMPL_CVT
#define NARROW_PAIR(ptx, nans)                                             \
  asm("cvt.rn." ptx ".f32 %0, %2, %1; min.s16x2 %0, %0, %3;" : "=&r"(pair) \
      : "f"(xpu_impl_float(low)), "f"(xpu_impl_float(high)), "r"(nans))
  uint32_t pair = low | high << 16;
  if (type == FLOAT16) NARROW_PAIR("f16x2", 0x7E007E00u);
  if (type == BFLOAT16) NARROW_PAIR("bf16x2", 0x7FC07FC0u);
  return pair;
#else
  return encoded(type, low) | encoded(type, high) << 16;
#endif
}
