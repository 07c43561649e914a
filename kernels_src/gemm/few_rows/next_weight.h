/* Prefetches parts of the next Weight into L2, while the memory would otherwise be idle.
 *
 * xpu/runtime/prefetch.py gives its bounds. Each block has a slice of it, and asks for chunks that
 * are spread over that slice, so that the next kernel's blocks all gain alike. Requests that pile
 * up delay the small kernels that run meanwhile, and the end of this one. So they go out at the
 * pace of an H100's memory, and stop when the mbarrier `stop` completes.
 */
enum { PREFETCH_ROUND_BYTES = 512 << 10 }; /* for all blocks together */
enum { PREFETCH_ROUND_CLOCKS = 300 };
enum { PREFETCH_ROUNDS = 48 }; /* They fill half of L2. */

XPU_FN uint32_t aligned_down(uint32_t bytes) { return bytes / 256 * 256; }

XPU_FN void prefetch_next_weight(const Gemm* gemm, uint32_t stop) {
  const uint32_t chunk = aligned_down(PREFETCH_ROUND_BYTES / xpu_num_groups(0));
  const uint32_t size = gemm->base[NEXT_END] - gemm->base[NEXT_START];
  const uint32_t slice = aligned_down(size / xpu_num_groups(0));
  const uint32_t step = max_u32(aligned_down(slice / PREFETCH_ROUNDS), chunk);
  const uint32_t num_chunks = min_u32(slice / step, PREFETCH_ROUNDS);

  /* From the end, since the next kernel asks for the start early by itself. */
  Bytes from = gemm->base[NEXT_START] + (xpu_group_id(0) + 1) * slice - chunk;
  const uint32_t start_time = clock();
  ROLLED for (uint32_t i = 0; i < num_chunks; i++, from -= step) {
    while ((uint32_t)clock() - start_time < i * PREFETCH_ROUND_CLOCKS) __nanosleep(20);
    if (mbarrier_test(stop, 0)) return;
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" :: "l"(from), "r"(chunk) : "memory");
  }
}
