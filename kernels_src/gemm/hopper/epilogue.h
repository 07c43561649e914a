/* Hopper's epilogue, which turns a warp's sums into results.
 *
 * A warp has 16 rows. In wgmma's layout, lane l has the rows l / 4 and l / 4 + 8, and of each octet
 * of 8 columns, the pair from 2 * (l % 4). Stored from there, a row would be written in small
 * pieces. So scores go through a strip of shared memory that is one cache line wide, from which
 * each lane takes chunks of 16 bytes.
 */
enum { STRIP = 128 / OUT_SIZE };           /* columns in a strip */
enum { CHUNK = 16 / OUT_SIZE };            /* columns in a chunk */
enum { STRIP_PITCH = 128 + 8 * OUT_SIZE }; /* The padding keeps the rows on different banks. */
enum { OVERLAP = ALIGNED ? 0 : 8 };        /* columns that a strip repeats from the one before */

struct Fragment {
  const uint32_t (&sums)[TILE_N / 2];
  Terms rows[2];
  const Terms* columns; /* They start at this lane's first column. */
};

/* `half` is 0 for the lane's upper row, and 1 for its lower one. */
XPU_FN uint2 score_pair(const Gemm* gemm, const Fragment& fragment, int octet, int half) {
  const uint32_t* sums = &fragment.sums[4 * octet + 2 * half];
  return {score(gemm, sums[0], fragment.rows[half], fragment.columns[8 * octet]),
          score(gemm, sums[1], fragment.rows[half], fragment.columns[8 * octet + 1])};
}

XPU_FN uint8_t* pair_in_strip(uint8_t* strip, int octet, int half) {
  const uint32_t lane = xpu_local_id(0) % 32;
  return strip + (lane / 4 + 8 * half) * STRIP_PITCH + (8 * octet + lane % 4 * 2) * OUT_SIZE;
}

/* A strip holds the scores as fused ops take them: rounded, and in the type of the result. */
XPU_FN uint2 stored_form(uint2 pair) {
  if (OUT_SIZE == 2) return {encoded_pair(OUT_TYPE, pair.x, pair.y), 0};
  return {encoded(OUT_TYPE, rounded(pair.x)), encoded(OUT_TYPE, rounded(pair.y))};
}

/* All scores are found before any is stored. The compiler cannot tell the strip from the columns'
 * terms, and would have each load of those wait for the store before it. */
XPU_FN void fill_strip(const Gemm* gemm, const Fragment& fragment, uint8_t* strip, int start) {
  enum { PAIRS = (OVERLAP + STRIP) / 4 };
  const int first_octet = (start - OVERLAP) / 8;
  const auto exists = [&](int i) { return (uint32_t)(first_octet + i / 2) < TILE_N / 8; };
  uint2 pairs[PAIRS];
  UNROLLED for (int i = 0; i < PAIRS; i++) {
    if (exists(i)) pairs[i] = stored_form(score_pair(gemm, fragment, first_octet + i / 2, i % 2));
  }
  UNROLLED for (int i = 0; i < PAIRS; i++) {
    uint8_t* to = pair_in_strip(strip, i / 2, i % 2);
    if (exists(i) && OUT_SIZE == 2) *(uint32_t*)to = pairs[i].x;
    if (exists(i) && OUT_SIZE == 4) *(uint2*)to = pairs[i];
  }
}

/* Fused ops */

XPU_FN uint32_t element_of(const uint32_t* words, int j) {
  return decoded(OUT_TYPE, OUT_SIZE == 2 ? words[j / 2] >> j % 2 * 16 & 0xFFFFu : words[j]);
}

/* A lane's part of OTHER for one strip. It is in flight while the strip's scores are computed. */
struct alignas(16) Others {
  uint32_t words[4][OTHER_ALIGNED ? 4 : CHUNK];
};

XPU_FN Others load_others(const Gemm* gemm, Coord origin, int strip_start, uint32_t columns) {
  const uint32_t lane = xpu_local_id(0) % 32;
  const uint32_t tile_column = strip_start + lane % 8 * CHUNK;
  const uint32_t column = origin.column + tile_column;
  Others others = {};
  UNROLLED for (int i = 0; HAS_OTHER && i < 4; i++) {
    const uint32_t row = origin.row + 4 * i + lane / 8;
    if (row >= end_row(gemm) || tile_column >= columns) continue;
    if (OTHER_ALIGNED) {
      Bytes top = address(gemm, OTHER, origin.batch, origin.row + lane / 8, 0) + column * OUT_SIZE;
      *(uint4*)others.words[i] = *(const uint4*)(top + 4 * i * gemm->params->strides[OTHER].m);
    } else {
      UNROLLED for (int j = 0; j < CHUNK; j++)
        others.words[i][j] = load_other(gemm, origin.batch, row, column + j);
    }
  }
  return others;
}

/* Brings the warp's part of OTHER into L2 during the main loop. */
XPU_FN void prefetch_others(const Gemm* gemm, Coord origin) {
  const uint32_t lane = xpu_local_id(0) % 32;
  const uint32_t row = origin.row + lane / 2;
  UNROLLED for (int start = 0; OTHER_ALIGNED && start < TILE_N; start += 2 * STRIP) {
    const uint32_t tile_column = start + lane % 2 * STRIP;
    if (row < end_row(gemm) && tile_column < TILE_N &&
        origin.column + tile_column < gemm->params->n) {
      Bytes line = address(gemm, OTHER, origin.batch, row, origin.column + tile_column);
      prefetch_l2(line);
    }
  }
}

/* A sum of two 16-bit floats that is rounded once has the bits of one that is rounded to float32
 * first, since that has over twice their precision. As in encoded_pair, the NaN is 0x7FFF. */
XPU_FN uint32_t sum_of_pairs(uint32_t a, uint32_t b) {
#define ADD_PAIRS(ptx, nans) \
  asm("add.rn." ptx " %0, %0, %1; min.s16x2 %0, %0, %2;" : "+r"(a) : "r"(b), "r"(nans))
  if (OUT_TYPE == FLOAT16) ADD_PAIRS("f16x2", 0x7E007E00u);
  else ADD_PAIRS("bf16x2", 0x7FC07FC0u);
  return a;
}

XPU_FN uint4 apply_fused_to_chunk(uint4 chunk, const uint32_t* others) {
  if (ONLY_ADDS && OTHER_ALIGNED && OUT_SIZE == 2) {
    return {sum_of_pairs(chunk.x, others[0]), sum_of_pairs(chunk.y, others[1]),
            sum_of_pairs(chunk.z, others[2]), sum_of_pairs(chunk.w, others[3])};
  }
  uint32_t words[4] = {chunk.x, chunk.y, chunk.z, chunk.w};
  uint32_t values[CHUNK];
  UNROLLED for (int j = 0; j < CHUNK; j++) {
    const uint32_t value = element_of(words, j);
    values[j] = apply_fused(value, OTHER_ALIGNED ? element_of(others, j) : others[j]);
  }
  UNROLLED for (int w = 0; w < 4; w++) {
    if constexpr (OUT_SIZE == 4) words[w] = encoded(OUT_TYPE, values[w]);
    else words[w] = encoded_pair(OUT_TYPE, values[2 * w], values[2 * w + 1]);
  }
  return {words[0], words[1], words[2], words[3]};
}

/* From a strip to global memory. Eight lanes take a row, so the warp takes four rows at a time. */

/* With ALIGNED, each row of the result consists of whole, aligned chunks. */
XPU_FN void copy_strip_aligned(const Gemm* gemm, Coord origin, const uint8_t* strip,
                               int strip_start, uint32_t columns, const Others& others) {
  const uint32_t lane = xpu_local_id(0) % 32;
  const uint32_t rows = end_row(gemm) - origin.row;
  const uint32_t tile_column = strip_start + lane % 8 * 16 / OUT_SIZE;
  Bytes row = address(gemm, OUT, origin.batch, origin.row + lane / 8, 0);
  Bytes to = row + (origin.column + tile_column) * OUT_SIZE;
  UNROLLED for (int top = 0; top < 16; top += 4) {
    const uint4 chunk = *(const uint4*)(strip + (top + lane / 8) * STRIP_PITCH + lane % 8 * 16);
    if (top + lane / 8 < rows && tile_column < columns) {
      *(uint4*)(to + top * gemm->params->strides[OUT].m) =
          HAS_FUSED ? apply_fused_to_chunk(chunk, others.words[top / 4]) : chunk;
    }
  }
}

/* Otherwise each row steps back by up to OVERLAP columns, to where its memory is aligned. */
XPU_FN void copy_strip_shifted(const Gemm* gemm, Coord origin, const uint8_t* strip,
                               int strip_start, uint32_t columns) {
  const uint32_t lane = xpu_local_id(0) % 32;
  const uint32_t rows = end_row(gemm) - origin.row;
  const int64_t row_stride = gemm->params->strides[OUT].m;
  const int64_t column_stride = ADJACENT ? OUT_SIZE : gemm->params->strides[OUT].n;
  Bytes to = address(gemm, OUT, origin.batch, origin.row + lane / 8, origin.column);
  strip += lane / 8 * STRIP_PITCH + OVERLAP * OUT_SIZE;
  UNROLLED for (int top = 0; top < 16; top += 4, to += 4 * row_stride, strip += 4 * STRIP_PITCH) {
    const int strip_column = lane % 8 * CHUNK - (uint32_t)(uint64_t)to / OUT_SIZE % 8;
    const int column = strip_start + strip_column;
    alignas(16) uint32_t words[4] = {};
    UNROLLED for (int j = 0; j < CHUNK; j++) {
      const uint32_t element = read_element(OUT_TYPE, (Bytes)strip + (strip_column + j) * OUT_SIZE);
      words[j * OUT_SIZE / 4] |= element << j * OUT_SIZE % 4 * 8;
    }
    if (top + lane / 8 >= rows) continue;

    if (HAS_FUSED) {
      uint32_t others[CHUNK];
      UNROLLED for (int j = 0; j < CHUNK; j++) {
        const bool is_inside = (uint32_t)(column + j) < columns;
        others[j] = is_inside ? load_other(gemm, origin.batch, origin.row + top + lane / 8,
                                           origin.column + column + j)
                              : 0;
      }
      *(uint4*)words = apply_fused_to_chunk(*(uint4*)words, others);
    }
    if (ADJACENT && column >= 0 && column + CHUNK <= columns) {
      *(uint4*)(to + column * column_stride) = {words[0], words[1], words[2], words[3]};
      continue;
    }
    UNROLLED for (int j = 0; j < CHUNK; j++) {
      if ((uint32_t)(column + j) < columns) {
        const uint32_t element = words[j * OUT_SIZE / 4] >> j * OUT_SIZE % 4 * 8;
        write_element(OUT_TYPE, to + (column + j) * column_stride, element);
      }
    }
  }
}

XPU_FN void store_scores(const Gemm* gemm, Coord origin, const Fragment& fragment, uint8_t* strip) {
  const uint32_t columns = min_u32(TILE_N, gemm->params->n - origin.column);
  UNROLLED for (int start = 0; start < TILE_N + OVERLAP; start += STRIP) {
    if (start >= columns + OVERLAP) break;
    const Others others = ALIGNED ? load_others(gemm, origin, start, columns) : Others{};
    fill_strip(gemm, fragment, strip, start);
    __syncwarp();
    if (ALIGNED) copy_strip_aligned(gemm, origin, strip, start, columns, others);
    else copy_strip_shifted(gemm, origin, strip, start, columns);
    __syncwarp();
  }
}

/* For search: stores the sort key of the best score in each RUN of columns. */
template <bool is_ragged>
XPU_FN void store_keys(const Gemm* gemm, Coord origin, const Fragment& fragment) {
  const uint32_t lane = xpu_local_id(0) % 32;
  const uint32_t columns = gemm->params->n - origin.column;
  const uint32_t row = origin.row + lane / 4 + lane % 2 * 8;
  uint32_t* to = (uint32_t*)address(gemm, OUT, origin.batch, row, origin.column / RUN);
  UNROLLED for (int run = 0; run < TILE_N / RUN; run++) {
    uint32_t best[2] = {WORST_SCORE, WORST_SCORE};
    uint32_t firsts = MASKED;
    UNROLLED for (int j = 0; j < RUN / 8; j++) {
      const int octet = run * RUN / 8 + j;
      if (FILTERED && FLOAT_SCORES)
        firsts &= fragment.columns[8 * octet].first & fragment.columns[8 * octet + 1].first;
      UNROLLED for (int half = 0; half < 2; half++) {
        uint2 pair = score_pair(gemm, fragment, octet, half);
        if (is_ragged && 8 * octet + lane % 4 * 2 >= columns) pair.x = WORST_SCORE;
        if (is_ragged && 8 * octet + lane % 4 * 2 + 1 >= columns) pair.y = WORST_SCORE;
        best[half] = better(best[half], better(pair.x, pair.y));
      }
    }
    /* Four lanes share two rows. The even ones go on with the upper row, and the odd the lower. */
    const uint32_t own = lane % 2 ? best[1] : best[0];
    uint32_t row_best = better(own, xpu_impl_exchange(lane % 2 ? best[0] : best[1], 1));
    row_best = better(row_best, xpu_impl_exchange(row_best, 2));
    UNROLLED for (int gap = 1; FILTERED && FLOAT_SCORES && gap <= 2; gap *= 2)
      firsts &= xpu_impl_exchange(firsts, gap);
    if (lane % 4 < 2 && row < end_row(gemm) && run * RUN < columns)
      to[run] = run_key(row_best, firsts);
  }
}

XPU_FN void store_results(const Gemm* gemm, Coord origin, const Fragment& fragment,
                          uint8_t* strip) {
  if (origin.row >= end_row(gemm) || origin.column >= gemm->params->n) return;
  if constexpr (RUN == 1) store_scores(gemm, origin, fragment, strip);
  else if (origin.column + TILE_N > gemm->params->n) store_keys<true>(gemm, origin, fragment);
  else store_keys<false>(gemm, origin, fragment);
}
