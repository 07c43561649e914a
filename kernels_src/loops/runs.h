/* CPU loops give a work-item long runs and plain loops, which the compiler turns into vector code.
 * Here a mode only fixes the stride of the inner loop at compile time; nothing needs alignment. */

#define VECTORISED_SUM _Pragma("clang loop vectorize_width(32) interleave_count(1)")

XPU_FN int64_t stride_of(int k, int64_t stride) {
  int mode = mode_of(k);
  return mode == DENSE || mode == ADJACENT ? size_of(k) : mode == STEPPED ? stride : 0;
}

/* The value of operand k, j elements past a place along the innermost axis. */
XPU_FN uint32_t value_across(int k, const Layout* layout, Place place, int64_t j) {
  return value_at(k, layout, place, j * stride_of(k, layout->axes[0].stride[k]));
}

/* The value of operand k, j elements past a place along the axis that is reduced. */
XPU_FN uint32_t value_along(int k, const Layout* layout, Place place, int64_t j) {
  return value_at(k, layout, place, j * stride_of(k, layout->step[k]));
}

XPU_FN void prefetch_elements(int k, Bytes start, int64_t first, int count) {
  UNROLLED for (int i = 0; i < count * size_of(k); i += 64) __builtin_prefetch(start + first * size_of(k) + i);
}

XPU_FN uint32_t batch_begin(const Layout* layout) { return xpu_group_id(0) * layout->batch; }
XPU_FN uint32_t batch_end(const Layout* layout) {
  return min_u32(batch_begin(layout) + layout->batch, layout->size);
}
