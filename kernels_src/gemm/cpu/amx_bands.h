/* A task's rows on AMX, in bands of 32. Four tiles hold 32 by 32 sums all along K, two hold a and
 * two hold b. A band is first copied into whole tiles, which stay in L1 if K is short, while b
 * streams from L2.
 *
 * The tiles are so fast that the epilogue takes a good part of their time. So a panel's epilogue is
 * spread over the next panel's steps along K, where it runs beside them.
 */
#include "gemm/cpu/amx.h"

#define MIN_AMX_ROWS (TILE_M + 1) /* Fewer only wait for the weight, which VNNI streams faster. */

enum { BAND = 2 * AMX_ROWS, STRIP_PITCH = 4 * STRIP };
enum { UPPER_LEFT, UPPER_RIGHT, LOWER_LEFT, LOWER_RIGHT, UPPER, LOWER, LEFT, RIGHT }; /* tiles */
static_assert(STRIP == 2 * LANES, "a strip is two tiles wide");

struct Band {
  Vector starts[BAND]; /* Each row's sums start as minus its excess. */
  Vector* codes;       /* for each step along K, a vector of each row */
  uint32_t top, height;
};

/* A band's sums for one panel. */
struct BandSums {
  Sums rows[BAND];
  const Panel* panel;
  uint32_t top, height;
};

/* While the tiles find `current`, the vectors finish `previous`. */
struct Pipeline {
  BandSums *previous, *current;
  uint32_t batch, next_row, rows_per_step;
};

/* Zeros pad K, so what b has there does not matter. Rows past the last give sums nobody reads. */
XPU_FN void copy_band(Band& band, const Gemm* gemm, uint32_t batch) {
  enum { TOGETHER = 8 }; /* Rows may all fall into one set of L1, which has 12 ways. */
  const uint32_t depth = gemm->params->k;
  ROLLED for (uint32_t first = 0; first < band.height; first += TOGETHER) {
    Bytes lines[TOGETHER];
    Vector excess[TOGETHER] = {};
    UNROLLED for (int r = 0; r < TOGETHER; r++)
      lines[r] = row_address(gemm, A, batch, band.top + first + r);
    Vector* to = band.codes + first;
    ROLLED for (uint32_t k = 0; k < depth; k += AMX_DEPTH, to += BAND) {
      UNROLLED for (int r = 0; r < TOGETHER; r++) {
        const Vector piece = load_partial(lines[r] + k, depth - k);
        to[r] = piece;
        if (FLIP) excess[r] = dots(excess[r], piece, (Vector)FLIP);
      }
    }
    UNROLLED for (int r = 0; r < TOGETHER; r++) band.starts[first + r] = 0 - reduce_add(excess[r]);
  }
}

/* Finishes the next few rows of the previous panel, and prefetches those of the current one. */
__attribute__((noinline)) static void finish_rows(const Gemm* gemm, Pipeline& pipeline,
                                                  uint32_t count) {
  BandSums &previous = *pipeline.previous, &current = *pipeline.current;
  const uint32_t end = min_u32(pipeline.next_row + count, BAND);
  ROLLED for (uint32_t r = pipeline.next_row; r < end; r++) {
    if (r < current.height)
      prefetch_row<true>(gemm, current.panel, pipeline.batch, current.top + r);
    if (r < previous.height)
      finish_row(gemm, previous.panel, pipeline.batch, previous.top + r, &previous.rows[r]);
  }
  pipeline.next_row = end;
}

/* Sums the strip that starts at a column of the current panel. With `streams`, b is in memory. */
XPU_FN void sum_strip(const Gemm* gemm, const Band& band, const Vector* b, uint32_t column,
                      bool streams, Pipeline& pipeline) {
  const bool is_tall = band.height > AMX_ROWS;
  const uint32_t depth = gemm->params->k;
  load_tile<UPPER_LEFT>(band.starts, VECTOR_BYTES);
  load_tile<UPPER_RIGHT>(band.starts, VECTOR_BYTES);
  if (is_tall) {
    load_tile<LOWER_LEFT>(band.starts + AMX_ROWS, VECTOR_BYTES);
    load_tile<LOWER_RIGHT>(band.starts + AMX_ROWS, VECTOR_BYTES);
  }
  const Vector* a = band.codes;
  ROLLED for (uint32_t k = 0; k < depth; k += AMX_DEPTH, a += BAND, b += AMX_ROWS * VECTORS) {
    load_tile<UPPER>(a, VECTOR_BYTES);
    load_tile<LEFT>(b, STRIP_PITCH);
    multiply_tiles<UPPER_LEFT, UPPER, LEFT>(A_SIGNED);
    load_tile<RIGHT>(b + 1, STRIP_PITCH);
    multiply_tiles<UPPER_RIGHT, UPPER, RIGHT>(A_SIGNED);
    if (is_tall) {
      load_tile<LOWER>(a + AMX_ROWS, VECTOR_BYTES);
      multiply_tiles<LOWER_LEFT, LOWER, LEFT>(A_SIGNED);
      multiply_tiles<LOWER_RIGHT, LOWER, RIGHT>(A_SIGNED);
    }
    if (streams) prefetch_strip<true>(b, AMX_DEPTH / 4);
    if (pipeline.next_row < BAND) finish_rows(gemm, pipeline, pipeline.rows_per_step);
  }
  Sums* sums = pipeline.current->rows;
  store_tile<UPPER_LEFT>(sums->at + column, sizeof(Sums));
  store_tile<UPPER_RIGHT>(sums->at + column + LANES, sizeof(Sums));
  if (is_tall) {
    store_tile<LOWER_LEFT>(sums[AMX_ROWS].at + column, sizeof(Sums));
    store_tile<LOWER_RIGHT>(sums[AMX_ROWS].at + column + LANES, sizeof(Sums));
  }
}

/* Finds the rows from `origin` up to `end`. The workspace has BAND rows, with K padded to 64. */
__attribute__((noinline)) static void run_bands(const Gemm* gemm, const Panel* panels,
                                                uint32_t columns, Coord origin, uint32_t end,
                                                const Vector* packed, Vector* workspace) {
  const uint32_t steps = cdiv(gemm->params->k, AMX_DEPTH);
  BandSums sums[2];
  sums[0].height = 0;
  Pipeline pipeline = {&sums[0], &sums[1], origin.batch, 0, cdiv(BAND, PANEL / STRIP * steps)};
  Band band;
  band.codes = workspace;
  configure_tiles();
  for (band.top = origin.row; band.top < end; band.top += BAND) {
    band.height = min_u32(BAND, end - band.top);
    copy_band(band, gemm, origin.batch);
    ROLLED for (uint32_t i = 0; i * PANEL < columns; i++) {
      BandSums* current = pipeline.current;
      current->top = band.top;
      current->height = band.height;
      current->panel = &panels[i];
      ROLLED for (uint32_t column = 0; column < panels[i].width; column += STRIP) {
        const Vector* strip = packed + (uint64_t)(i * PANEL + column) * steps;
        sum_strip(gemm, band, strip, column, IN_PLACE && band.top == origin.row, pipeline);
      }
      if (pipeline.next_row < BAND) finish_rows(gemm, pipeline, BAND);
      pipeline.current = pipeline.previous;
      pipeline.previous = current;
      pipeline.next_row = 0;
    }
  }
  release_tiles();
  pipeline.current->height = 0;
  finish_rows(gemm, pipeline, BAND);
}
