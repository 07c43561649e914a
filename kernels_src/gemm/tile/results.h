/* From a wave's sums to results. `inner` is where its part starts in the tile. */

/* A run's best score is found for each lane and each wave that have some of it, and then among those. */
enum { PIECE = RUN > 1 && RUN < WAVE_N ? RUN : WAVE_N, SHARERS = 16 / HELD_N };
enum { PARTIALS = TILE_N / PIECE * SHARERS, PARTIAL_PITCH = PARTIALS + 1 };

typedef struct {
  Terms rows[TILE_M], columns[TILE_N];
  uint32_t partials[RUN > 1 ? TILE_M * PARTIAL_PITCH : 1];
} Ending;

XPU_FN Terms terms_at(XPU_SHARED_PTR const Terms* terms) {
  const Terms copy = {terms->first, terms->second};
  return copy;
}
XPU_FN void put_terms(XPU_SHARED_PTR Terms* to, Terms terms) { to->first = terms.first, to->second = terms.second; }

#if RUN == 1
/* With ALIGNED, each row of the result is whole chunks of 16 bytes. */
enum { STORED = ALIGNED && HELD_N >= 4 ? 4 : 1 }; /* scores at once */

XPU_FN void store_neighbours(Bytes to, const uint32_t* s) {
  if (STORED == 4 && OUT_SIZE == 2) {
    const Words2 halves = {encoded_pair(TYPE0, s[0], s[1]), encoded_pair(TYPE0, s[2], s[3])};
    *(XPU_GLOBAL Words2*)to = halves;
  } else if (STORED == 4) {
    const Words4 chunk = {encoded(TYPE0, s[0]), encoded(TYPE0, s[1]), encoded(TYPE0, s[2]), encoded(TYPE0, s[3])};
    *(XPU_GLOBAL Words4*)to = chunk;
  } else {
    write_element(TYPE0, to, encoded(TYPE0, s[0]));
  }
}

XPU_FN void store_results(const Gemm* p, Spot corner, Spot inner, const Sums* sums, XPU_SHARED_PTR Ending* ending) {
  const uint32_t left = inner.column + lane_column();
  const int32_t columns = p->params->n - corner.column - left;
  const int64_t step = ALIGNED ? OUT_SIZE : p->params->of[OUT].n;
  UNROLLED for (int i = 0; i < BLOCKS_M * HELD_M; i++) {
    const uint32_t down = inner.row + i / HELD_M * 16 + lane_row(i % HELD_M);
    if (corner.row + down >= p->params->m) continue;
    const Terms of_row = terms_at(ending->rows + down);
    Bytes to = address(p, OUT, corner.batch, corner.row + down, corner.column + left);
    uint32_t others[BLOCKS_N * HELD_N]; /* No load could start before an earlier store. */
    UNROLLED for (int k = 0; k < BLOCKS_N * HELD_N; k++) {
      const int across = k / HELD_N * 16 + k % HELD_N;
      others[k] = across < columns ? other_at(p, corner.batch, corner.row + down, corner.column + left + across) : 0;
    }
    UNROLLED for (int k = 0; k < BLOCKS_N * HELD_N; k += STORED) {
      const int j = k / HELD_N, across = 16 * j + k % HELD_N;
      uint32_t scores[4];
      UNROLLED for (int e = 0; e < STORED; e++)
        scores[e] = score(p, sum_at(sums, i / HELD_M, i % HELD_M, j, k % HELD_N + e), of_row, terms_at(ending->columns + left + across + e));
      UNROLLED for (int e = 0; e < STORED; e++) scores[e] = through_tail(rounded(scores[e]), others[k + e]);
      if (across < columns) store_neighbours(to + across * step, scores);
    }
  }
}

#else
/* Columns past the edge repeat the last one, so they change no run's best score. With a mask, a partial
 * is a key already, since a score cannot tell a kept NaN from a column left out. */
XPU_FN void store_results(const Gemm* p, Spot corner, Spot inner, const Sums* sums, XPU_SHARED_PTR Ending* ending) {
  UNROLLED for (int first = 0; first < WAVE_N; first += PIECE) {
    uint32_t best[BLOCKS_M * HELD_M], firsts = LEFT_OUT;
    UNROLLED for (int i = 0; i < BLOCKS_M * HELD_M; i++) {
      const Terms of_row = terms_at(ending->rows + inner.row + i / HELD_M * 16 + lane_row(i % HELD_M));
      UNROLLED for (int k = 0; k < PIECE / 16 * HELD_N; k++) {
        const int j = first / 16 + k / HELD_N, e = k % HELD_N;
        const Terms of_column = terms_at(ending->columns + inner.column + 16 * j + lane_column() + e);
        const uint32_t value = score(p, sum_at(sums, i / HELD_M, i % HELD_M, j, e), of_row, of_column);
        best[i] = k ? better(best[i], value) : value;
        if (FILTERED && !i) firsts &= of_column.first;
      }
    }
    const uint32_t place = (inner.column + first) / PIECE * SHARERS + lane_column() / HELD_N;
    UNROLLED for (int i = 0; i < BLOCKS_M * HELD_M; i++)
      ending->partials[(inner.row + i / HELD_M * 16 + lane_row(i % HELD_M)) * PARTIAL_PITCH + place] =
          FILTERED ? run_key(best[i], firsts) : best[i];
  }
  xpu_barrier();
  enum { RUNS = TILE_N / RUN, EACH = PARTIALS / RUNS };
  for (uint32_t i = xpu_local_id(0); i < TILE_M * RUNS; i += GROUP) {
    const uint32_t down = i / RUNS, run = i % RUNS;
    XPU_SHARED_PTR const uint32_t* partials = ending->partials + down * PARTIAL_PITCH + run * EACH;
    uint32_t best = partials[0];
    UNROLLED for (int k = 1; k < EACH; k++) best = FILTERED ? max_u32(best, partials[k]) : better(best, partials[k]);
    if (corner.row + down < p->params->m && corner.column + run * RUN < p->params->n)
      store(p, corner.batch, corner.row + down, corner.column / RUN + run, FILTERED ? best : sort_key(best));
  }
}
#endif
