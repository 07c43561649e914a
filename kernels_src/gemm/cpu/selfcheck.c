/* The known-answer check of VNNI or AVX2: a signed dot, and whether the compiler's target has it. */
#include "elements.h"

#define SIGNED1 1
#define SIGNED2 1
#if VNNI ? defined(__AVX512BW__) : defined(__AVX2__)
#include "gemm/cpu/vectors.h"
#endif

XPU_KERNEL selfcheck(XPU_GLOBAL const uint32_t* pairs, XPU_GLOBAL uint32_t* results) {
  results += 9 * xpu_global_id(0), pairs += 2 * xpu_global_id(0);
#ifdef LANES
  allow_assembly();
  Vector a = pairs[0], b = pairs[1];
  results[0] = dots(a, a, b ^ FLIP).s7 - excess_of((Bytes)pairs, 4);
  results[1] = 1;
#else
  results[1] = 0;
#endif
}
