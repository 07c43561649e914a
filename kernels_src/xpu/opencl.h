/* The OpenCL C 1.2 dialect. Build with -cl-fp32-correctly-rounded-divide-sqrt where the device
 * offers it: without that flag the standard lets a quotient be 2.5 ulp off. */
#define XPU_IMPL_OPENCL 1

#pragma OPENCL FP_CONTRACT OFF
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

#include "xpu/integers.h"

#define XPU_KERNEL __kernel void
#define XPU_FN static inline __attribute__((always_inline))
#define XPU_GLOBAL __global
#define XPU_SHARED __local
#define XPU_SHARED_PTR __local
#define XPU_NATIVE_LANES 0
#define XPU_IMPL_SIZED_KERNEL(size) __attribute__((reqd_work_group_size(size, 1, 1))) XPU_KERNEL

#ifndef XPU_DOT4
#define XPU_DOT4 XPU_DOT4_SCALAR
#endif

XPU_FN uint32_t xpu_local_id(int d) { return (uint32_t)get_local_id(d); }
XPU_FN uint32_t xpu_group_id(int d) { return (uint32_t)get_group_id(d); }
XPU_FN uint32_t xpu_local_size(int d) { return (uint32_t)get_local_size(d); }
XPU_FN uint32_t xpu_num_groups(int d) { return (uint32_t)get_num_groups(d); }
XPU_FN uint64_t xpu_global_id(int d) { return get_global_id(d); }
#define xpu_barrier() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)

XPU_FN uint32_t xpu_impl_bits(float x) { return as_uint(x); }
XPU_FN float xpu_impl_float(uint32_t bits) { return as_float(bits); }
XPU_FN float xpu_impl_fma(float a, float b, float c) { return fma(a, b, c); }
XPU_FN uint32_t xpu_impl_mul_high(uint32_t a, uint32_t b) { return (uint64_t)a * b >> 32; }
XPU_FN float xpu_abs_f32(float x) { return fabs(x); }
XPU_FN float xpu_div_f32(float a, float b) { return a / b; }
XPU_FN float xpu_sqrt_f32(float x) { return sqrt(x); }

XPU_FN uint32_t xpu_atomic_add_u32(__global uint32_t* p, uint32_t value) {
  return atomic_add(p, value);
}
XPU_FN void xpu_impl_atomic_max_u32(__global uint32_t* p, uint32_t value) { atomic_max(p, value); }
