/* Multiply-adds of bytes at the pace of the instructions alone: nothing is loaded or packed. */
#include "elements.h"
#include "gemm/cpu/vectors.h"

#ifdef __AMX_INT8__
#include "gemm/cpu/amx.h"

XPU_KERNEL peak(const uint64_t* macs) {
  configure_tiles();
  const uint64_t step_macs = 4 * AMX_ROWS * LANES * AMX_DEPTH;
  ROLLED for (uint64_t steps = *macs / xpu_num_groups(0) / step_macs; steps; steps--) {
    multiply_tiles<0, 4, 6>(A_SIGNED);
    multiply_tiles<1, 4, 7>(A_SIGNED);
    multiply_tiles<2, 5, 6>(A_SIGNED);
    multiply_tiles<3, 5, 7>(A_SIGNED);
  }
  release_tiles();
}

#else
#define CHAINS 12

#if defined(__ARM_FEATURE_MATMUL_INT8)
#define MACS (8 * LANES)
XPU_FN void step(Vector& sums, Vector a, Vector b) {
  __asm__("smmla %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(a), "w"(b));
}
#elif HAS_DOT4
#define MACS (4 * LANES)
XPU_FN void step(Vector& sums, Vector a, Vector b) { sums = dots(sums, a, b); }
#else
#define MACS (2 * LANES)
XPU_FN void step(Vector& sums, Vector a, Vector b) { sums += pair_dots((Shorts)a, (Shorts)b); }
#endif

#ifdef __x86_64__
#define OPAQUE(v) __asm__ volatile("" : "+v"(v))
#else
#define OPAQUE(v) __asm__ volatile("" : "+w"(v))
#endif

XPU_KERNEL peak(const uint64_t* macs) {
  Vector a = 1, b = 2, sums[CHAINS] = {};
  ROLLED for (uint64_t steps = *macs / xpu_num_groups(0) / (CHAINS * MACS); steps; steps--) {
    UNROLLED for (int i = 0; i < CHAINS; i++) {
      OPAQUE(a);
      step(sums[i], a, b);
      OPAQUE(sums[i]);
    }
  }
}
#endif
XPU_IMPL_EXPORT(peak)
