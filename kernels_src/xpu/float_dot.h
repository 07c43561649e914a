/* Dot products of floats: each product and each sum is rounded to float32, from left to right.
 *
 * No vendor's dot instruction is used. AMD's v_dot2_f32_f16 rounds in another way and flushes
 * denormals, and OpenCL's dot leaves the order open.
 */
XPU_FN float xpu_impl_add_product(float sum, float a, float b) {
  return xpu_impl_add(sum, xpu_impl_multiply(a, b));
}

XPU_FN float xpu_dot2(float a0, float a1, float b0, float b1) {
  return xpu_impl_quiet(xpu_impl_add_product(xpu_impl_multiply(a0, b0), a1, b1));
}

XPU_FN float xpu_dot3(float a0, float a1, float a2, float b0, float b1, float b2) {
  float two = xpu_impl_add_product(xpu_impl_multiply(a0, b0), a1, b1);
  return xpu_impl_quiet(xpu_impl_add_product(two, a2, b2));
}

XPU_FN float xpu_dot4(float a0, float a1, float a2, float a3, float b0, float b1, float b2,
                      float b3) {
  float two = xpu_impl_add_product(xpu_impl_multiply(a0, b0), a1, b1);
  return xpu_impl_quiet(xpu_impl_add_product(xpu_impl_add_product(two, a2, b2), a3, b3));
}

/* (a0 * b0 + a1 * b1) + c in float32. The first four are float16, as their bits. */
XPU_FN float xpu_dot2add(uint16_t a0, uint16_t a1, uint16_t b0, uint16_t b1, float c) {
  float first = xpu_impl_multiply(xpu_float16_to_float(a0), xpu_float16_to_float(b0));
  float both = xpu_impl_add_product(first, xpu_float16_to_float(a1), xpu_float16_to_float(b1));
  return xpu_impl_quiet(xpu_impl_add(both, c));
}
