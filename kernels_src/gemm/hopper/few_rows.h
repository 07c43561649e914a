/* What FEW_ROWS puts in place of wgmma, and of TMA's loads of a.
 *
 * wgmma always multiplies 64 rows, so a narrow tile of 16 spends most of its time on the others.
 * With mma.sync, each of the four warps takes its own 32 bytes of each step. In the end the first
 * warp adds up their sums, and then has them in wgmma's layout. The rows that exist come by
 * cp.async, which is quicker than TMA's boxes of 16. The sums of the others are never stored.
 */

/* Starts to copy a stage's part of each row, in TMA's swizzle. Bytes past K become zeros. */
XPU_FN void copy_rows(uint8_t (&a)[STEPS][TILE_M][128], const Gemm* gemm, Coord origin,
                      uint32_t k) {
  const Params& params = *gemm->params;
  const uint32_t lane = xpu_local_id(0) % 32;
  const uint32_t first = k + 16 * lane;
  const uint32_t bytes = first < params.k ? min_u32(params.k - first, 16) : 0;
  Bytes from = address(gemm, A, origin.batch, 0, 0) + (bytes ? first : 0);
  ROLLED for (uint32_t row = 0; row < params.m && lane < 8 * STEPS; row++) {
    const uint32_t to = shared_address(&a[lane / 8][row][16 * (lane % 8 ^ row % 8)]);
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"(to), "l"(from), "r"(bytes) : "memory");
    from += params.strides[A].m;
  }
}

/* The thread arrives at the barrier once its copies have. */
XPU_FN void arrive_after_copies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" :: "r"(barrier) : "memory");
}

/* Loads four matrices of 8 rows by 16 bytes. Each lane names a row of TMA's swizzled box. */
XPU_FN uint4 load_matrices(const uint8_t (*box)[128], uint32_t row, uint32_t chunk) {
  uint4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(shared_address(&box[row][16 * (chunk ^ row % 8)]))
               : "memory");
  return words;
}

XPU_FN void mma(uint32_t* sums, uint4 a, uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32" SIGNS
      ".s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

XPU_FN void add_own_quarter(uint32_t (&sums)[TILE_N / 2], const uint8_t (&a)[TILE_M][128],
                            const uint8_t (&b)[TILE_N][128]) {
  const uint32_t lane = xpu_local_id(0) % 32;
  const uint32_t chunk = xpu_local_id(0) % 128 / 32 * 2;
  const uint4 rows = load_matrices(a, lane % 16, chunk + lane / 16);
  UNROLLED for (int n = 0; n < TILE_N; n += 16) {
    const uint4 columns = load_matrices(b, n + lane / 16 * 8 + lane % 8, chunk + lane / 8 % 2);
    mma(&sums[n / 2], rows, columns.x, columns.y);
    mma(&sums[n / 2 + 4], rows, columns.z, columns.w);
  }
}

/* The other warps hand their sums over through their strips, 16 of each thread at a time. */
XPU_FN void add_quarters(uint32_t (&sums)[TILE_N / 2], uint8_t (*strips)[16 * STRIP_PITCH]) {
  const uint32_t lane = xpu_local_id(0) % 32;
  const uint32_t warp = xpu_local_id(0) % 128 / 32;
  UNROLLED for (int first = 0; first < TILE_N / 2; first += 16) {
    const int end = first + 16 < TILE_N / 2 ? first + 16 : TILE_N / 2;
    UNROLLED for (int i = first; i < end; i += 4) {
      uint4* to = (uint4*)strips[warp] + 8 * (i - first) + lane;
      if (warp) *to = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
    }
    warpgroup_sync(1);
    UNROLLED for (int other = 1; !warp && other < 4; other++) {
      UNROLLED for (int i = first; i < end; i += 4) {
        const uint4 theirs = ((const uint4*)strips[other])[8 * (i - first) + lane];
        sums[i] += theirs.x;
        sums[i + 1] += theirs.y;
        sums[i + 2] += theirs.z;
        sums[i + 3] += theirs.w;
      }
    }
    warpgroup_sync(1);
  }
}
