/* result = apply(the inputs) for every element, on a CPU. With STREAMS, the result is dense and too
 * large for the caches. */

XPU_FN void map_run(const Layout* layout, Place place, Bytes to, int64_t first, int64_t count) {
  const int64_t stride = stride_of(0, layout->axes[0].stride[0]);
  VECTORISED for (int64_t j = 0; j < count; j++) {
    uint32_t x[OPERANDS];
    EACH_INPUT(x[k] = value_across(k, layout, place, first + j))
    store(0, to + j * stride, apply(x));
  }
}

/* An ordinary store first reads its cache line. These whole lines go straight to memory. */
XPU_FN void stream_line(const Layout* layout, Place place, int64_t first) {
  typedef uint32_t Line __attribute__((ext_vector_type(16)));
  Line line;
  map_run(layout, place, (Bytes)&line, first, sizeof line / size_of(0));
  __builtin_nontemporal_store(line, (Line*)(place.address[0] + first * size_of(0)));
}

KERNEL(Layout layout) {
  const Pointers pointers = POINTERS;
  for (uint32_t index = batch_begin(&layout), end = batch_end(&layout); index < end;) {
    const Place place = locate(&layout, pointers, index);
    int64_t run = MODE1 == SCATTERED ? 1 : min_u32(end - index, layout.axes[0].extent - place.column);
    const uint32_t past_line = (uint64_t)place.address[0] % 64, line = 64 / size_of(0);
    if (STREAMS && past_line) run = min_u32(run, cdiv(64 - past_line, size_of(0)));
    if (STREAMS && !past_line && run >= line) {
      run -= run % line;
      for (int64_t first = 0; first < run; first += line) stream_line(&layout, place, first);
    } else {
      map_run(&layout, place, place.address[0], 0, run);
    }
    index += run;
  }
  if (STREAMS) __atomic_thread_fence(__ATOMIC_SEQ_CST);
}
