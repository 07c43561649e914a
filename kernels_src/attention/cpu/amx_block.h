/* A task's rows against one block on AMX, in bands of 16.
 *
 * Tiles and vectors meet only in memory, and each would wait long for the other's stores. So the
 * tiles find the next band's dots before this one's softmax, and a band's products are added to its
 * sums only after the next one's softmax.
 */
#include "gemm/cpu/amx.h"

#define MIN_AMX_ROWS (2 * AMX_ROWS) /* VNNI is as fast for fewer. */

enum { ROWS_TILE = 4, EVEN_TILE, ODD_TILE }; /* The tiles 0 to 3 hold sums. */
static_assert(TILE_ROWS % AMX_ROWS == 0, "a task is whole tiles");

/* Adds the product of ROWS_TILE and 16 columns to a tile of sums. */
template <int sums> XPU_FN void add_columns(const uint8_t* columns, int width, bool is_a_signed) {
  enum { COLUMNS_TILE = sums % 2 ? ODD_TILE : EVEN_TILE };
  load_tile<COLUMNS_TILE>(columns, 4 * width);
  multiply_tiles<sums, ROWS_TILE, COLUMNS_TILE>(is_a_signed);
}

XPU_FN void multiply_keys(Integers<BLOCK>* dots, const uint8_t* queries, const Block& block) {
  static_assert(qk::WIDTH == BLOCK, "the keys are one strip");
  zero_tile<0>();
  zero_tile<1>();
  zero_tile<2>();
  zero_tile<3>();
  ROLLED for (int k = 0; k < HEAD_DIM; k += AMX_DEPTH) {
    const uint8_t* keys = block.keys + k * BLOCK;
    load_tile<ROWS_TILE>(queries + k, HEAD_DIM);
    add_columns<0>(keys, BLOCK, true);
    add_columns<1>(keys + VECTOR_BYTES, BLOCK, true);
    add_columns<2>(keys + 2 * VECTOR_BYTES, BLOCK, true);
    add_columns<3>(keys + 3 * VECTOR_BYTES, BLOCK, true);
  }
  store_tile<0>(dots->vectors, sizeof *dots);
  store_tile<1>(dots->vectors + 1, sizeof *dots);
  store_tile<2>(dots->vectors + 2, sizeof *dots);
  store_tile<3>(dots->vectors + 3, sizeof *dots);
}

/* Finds the products for 16 elements of the head, and then for the rest. A tile is stored two steps
 * after it was multiplied, when its sums are ready. */
template <int step = 0>
XPU_FN void multiply_values(Integers<HEAD_DIM>* products, const Block& block) {
  if constexpr (step < PIECES) {
    zero_tile<step % 4>();
    add_columns<step % 4>(block.values + value_offset(step * LANES), pv::WIDTH, false);
  }
  if constexpr (step >= 2)
    store_tile<(step - 2) % 4>(products->vectors + step - 2, sizeof *products);
  if constexpr (step <= PIECES) multiply_values<step + 1>(products, block);
}

/* Lane r is the largest element of row r. */
XPU_FN Piece row_maxima(const float (*scores)[BLOCK], uint32_t height) {
  Piece x[AMX_ROWS];
  UNROLLED for (int r = 0; r < AMX_ROWS; r++) {
    const float* row = scores[min_u32(r, height - 1)];
    x[r] = larger(larger(load<Piece>(row), load<Piece>(row + 16)),
                  larger(load<Piece>(row + 32), load<Piece>(row + 48)));
  }
  UNROLLED for (int count = AMX_ROWS / 2; count; count /= 2) {
    UNROLLED for (int r = 0; r < count; r++) {
      x[r] = larger(SHUFFLED(16, x[2 * r], x[2 * r + 1], 2 * i),
                    SHUFFLED(16, x[2 * r], x[2 * r + 1], 2 * i + 1));
    }
  }
  return x[0];
}

/* From a band's dots to the codes of its weights, and the scale of each row's products. */
XPU_FN void weigh_band(uint8_t (*codes)[BLOCK], float* scales, const Integers<BLOCK>* dots,
                       Workspace& work, const Attention* p, const Task& task, const Block& block,
                       uint32_t index, Band band) {
  alignas(64) float scores[AMX_ROWS][BLOCK];
  ROLLED for (uint32_t r = 0; r < band.height; r++) {
    const uint32_t row = band.first + r, excess = work.rows[row / TILE_M].excess[row % TILE_M];
    const QueryTerms query = work.query_terms[row];
    const float scale = finite_scale(query.scale);
    VECTORISED for (int j = 0; j < BLOCK; j++) {
      const float dot = (int32_t)(dots[r].at[j] - excess) * block.terms[KEY_SCALE][j];
      scores[r][j] = score_of(dot, scale, query.shift, block.terms[VALUE_LOG][j]);
    }
  }
  mask_band(scores, p, task, index, band);

  alignas(64) float max_scores[AMX_ROWS], offsets[AMX_ROWS];
  alignas(64) int32_t levels[AMX_ROWS];
  *(Piece*)max_scores = row_maxima(scores, band.height);
  const int32_t* run_levels = work.run_level + band.first;
  VECTORISED for (uint32_t r = 0; r < AMX_ROWS; r++) {
    const Scaling scaling = scaling_of(max_scores[r], r < band.height ? run_levels[r] : 0);
    offsets[r] = scaling.offset;
    scales[r] = scaling.scale;
    levels[r] = scaling.level;
  }
  ROLLED for (uint32_t r = 0; r < band.height; r++) {
    raise_level(work, band.first + r, levels[r]);
    weigh(codes[r], work.run[band.first + r], scores[r], block, {offsets[r], scales[r], levels[r]});
  }
}

XPU_FN void add_products(Workspace& work, const Integers<HEAD_DIM>* products, const float* scales,
                         Band band) {
  ROLLED for (uint32_t r = 0; r < band.height; r++) {
    float* sums = work.run[band.first + r].values;
    const float scale = scales[r];
    VECTORISED for (int i = 0; i < HEAD_DIM; i++)
      sums[i] = xpu_impl_fma(products[r].at[i], scale, sums[i]);
  }
}

__attribute__((noinline)) static void add_block_on_tiles(Workspace& work, const Attention* p,
                                                         const Task& task, const Block& block,
                                                         uint32_t index, uint32_t rows) {
  /* The bands from `begin` to `end` see some of the block. */
  uint32_t begin = 0, end = rows;
  while (begin < end) {
    const uint32_t last_row = task.row + min_u32(begin + AMX_ROWS, rows) - 1;
    if (visible_to(p->params, task.head, last_row) > index * BLOCK) break;
    begin += AMX_ROWS;
  }
  while (begin < end) {
    const uint32_t last_band = (end - 1) / AMX_ROWS * AMX_ROWS;
    if (first_block_seen(task.head, task.row + last_band) <= index) break;
    end = last_band;
  }
  if (begin >= end) return;

  Integers<BLOCK> dots[2][AMX_ROWS];
  Integers<HEAD_DIM> products[AMX_ROWS];
  alignas(64) uint8_t codes[AMX_ROWS][BLOCK];
  alignas(64) float scales[2][AMX_ROWS];
  multiply_keys(dots[0], work.queries[begin], block);
  Band before = {};
  uint32_t turn = 0;
  for (uint32_t first = begin; first < end; first += AMX_ROWS, turn ^= 1) {
    const Band band = {first, min_u32(AMX_ROWS, end - first)};
    const uint32_t next = first + AMX_ROWS;
    if (next < end) multiply_keys(dots[turn ^ 1], work.queries[next], block);
    weigh_band(codes, scales[turn], dots[turn], work, p, task, block, index, band);
    add_products(work, products, scales[turn ^ 1], before);
    load_tile<ROWS_TILE>(codes, BLOCK);
    multiply_values(products, block);
    before = band;
  }
  add_products(work, products, scales[turn ^ 1], before);
}
