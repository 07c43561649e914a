/* With DEFER_STORES, a tile's results wait in registers, and one strip of them is stored in each
 * stage of the next tile's main loop. Only 16-bit results fit beside the sums, and fused ops would
 * have too few registers left. */
enum { STRIPS = (TILE_N + STRIP - 1) / STRIP };
enum { STRIP_PAIRS = STRIP / 4 }; /* a lane's pairs of results in one strip */

/* The strip from column `next` on is in shared memory, and the later ones are in `pairs`. */
struct Deferred {
  Coord origin;
  uint32_t next;
  uint32_t columns;
  uint32_t pairs[STRIPS][STRIP_PAIRS];

  __device__ bool has_strips() const { return next < columns; }
};

XPU_FN void defer_scores(const Gemm* gemm, Deferred& deferred, Coord origin,
                         const Fragment& fragment, uint8_t* strip) {
  deferred.origin = origin;
  deferred.next = 0;
  deferred.columns = origin.row < end_row(gemm) && origin.column < gemm->params->n
                         ? min_u32(TILE_N, gemm->params->n - origin.column)
                         : 0;
  fill_strip(gemm, fragment, strip, 0);
  UNROLLED for (int s = 1; s < STRIPS; s++) {
    if (s * STRIP >= deferred.columns) break;
    UNROLLED for (int i = 0; i < STRIP_PAIRS && s * STRIP + i / 2 * 8 < TILE_N; i++) {
      const uint2 pair = score_pair(gemm, fragment, s * STRIP / 8 + i / 2, i % 2);
      deferred.pairs[s][i] = encoded_pair(OUT_TYPE, pair.x, pair.y);
    }
  }
}

/* Stores the strip that is in shared memory, and puts the next one there. */
XPU_FN void store_deferred(const Gemm* gemm, Deferred& deferred, uint8_t* strip) {
  __syncwarp();
  copy_strip_aligned(gemm, deferred.origin, strip, deferred.next, deferred.columns, {});
  __syncwarp();
  deferred.next += STRIP;
  /* Registers cannot be indexed at run time, so each strip has its own copy of this code. */
  UNROLLED for (int s = 1; s < STRIPS; s++) {
    if (deferred.next != s * STRIP) continue;
    UNROLLED for (int i = 0; i < STRIP_PAIRS; i++)
      *(uint32_t*)pair_in_strip(strip, i / 2, i % 2) = deferred.pairs[s][i];
  }
}
