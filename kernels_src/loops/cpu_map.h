/* result = apply(the inputs) for every element, on a CPU. With STREAMS, the result is dense and too
 * large for the caches. */
#define AHEAD 512 /* elements. Arithmetic fills a core's queues, which then never reach the next loads. */

XPU_FN void map_run(const Layout* layout, Place place, Bytes to, int64_t first, int64_t count) {
  const int64_t stride = stride_of(0, layout->axes[0].stride[0]);
  const auto map = [&](int64_t j) __attribute__((always_inline)) {
    uint32_t x[OPERANDS];
    EACH_INPUT(x[k] = value_across(k, layout, place, first + j))
    store(0, to + j * stride, apply(x));
  };
  const int64_t whole = MODE0 == ADJACENT && MODE1 == ADJACENT && !STREAMS ? count & -64 : 0;
  for (int64_t block = 0; block < whole; block += 64) {
    EACH_INPUT(if (mode_of(k) == ADJACENT) prefetch_elements(k, place.address[k], first + block + AHEAD, 64))
    prefetch_elements(0, to, block + AHEAD, 64);
    INTERLEAVED for (int64_t j = 0; j < 64; j++) map(block + j);
  }
  VECTORISED for (int64_t j = whole; j < count; j++) map(j);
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
