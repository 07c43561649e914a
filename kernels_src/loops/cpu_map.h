/* result = apply(the inputs) for every element, on a CPU. */
KERNEL(Layout layout) {
  const Pointers pointers = POINTERS;
  int64_t stride = stride_of(0, layout.axes[0].stride[0]);
  for (uint32_t index = batch_begin(&layout), end = batch_end(&layout); index < end;) {
    Place place = locate(&layout, pointers, index);
    int64_t run = MODE1 == SCATTERED ? 1 : min_u32(end - index, layout.axes[0].extent - place.column);
    VECTORISED for (int64_t j = 0; j < run; j++) {
      uint32_t x[OPERANDS];
      EACH_INPUT(x[k] = value_across(k, &layout, place, j))
      store(0, place.address[0] + j * stride, apply(x));
    }
    index += run;
  }
}
