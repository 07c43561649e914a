/* Plain C99 or C++ on the host: enough for the float, math, conversion and both dot families. */
#define XPU_IMPL_HOST 1
#define XPU_IMPL_FLOAT64 0

#include <math.h>
#include <stdint.h>
#include <string.h>

#define XPU_FN static inline
#define XPU_GLOBAL

#ifndef XPU_DOT4
#define XPU_DOT4 XPU_DOT4_SCALAR
#endif

XPU_FN uint32_t xpu_impl_bits(float x) {
  uint32_t bits;
  memcpy(&bits, &x, sizeof bits);
  return bits;
}
XPU_FN float xpu_impl_float(uint32_t bits) {
  float x;
  memcpy(&x, &bits, sizeof x);
  return x;
}
/* GCC fuses by default and ignores the pragma against it, but it cannot see through a volatile. */
XPU_FN float xpu_impl_multiply(float a, float b) {
  volatile float product = a * b;
  return product;
}
XPU_FN float xpu_impl_add(float a, float b) {
  volatile float first = a, second = b;
  return first + second;
}
XPU_FN float xpu_impl_fma(float a, float b, float c) { return fmaf(a, b, c); }
XPU_FN float xpu_impl_max(float a, float b) { return a > b ? a : b; }
XPU_FN float xpu_impl_min(float a, float b) { return a < b ? a : b; }
XPU_FN float xpu_abs_f32(float x) { return fabsf(x); }
XPU_FN float xpu_div_f32(float a, float b) { return a / b; }
XPU_FN float xpu_sqrt_f32(float x) { return sqrtf(x); }
