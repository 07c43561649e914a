/* Attention on a CPU. A task takes each block past all of its rows, TILE_M at a time, so that the
 * block stays in L1. The rows' codes and sums are in the thread's workspace. Vectors run along the
 * keys. */
#include "attention/attention.h"
#include "attention/cpu/blocks.h"

struct Sums {
  float values[HEAD_DIM];
  union {
    float weights[16];
    Piece all_weights;
  };
};

struct Workspace {
  Block block;
  Sums run[TILE_ROWS], total[TILE_ROWS];
  alignas(64) uint8_t queries[TILE_ROWS][HEAD_DIM];
  alignas(64) uint8_t prepared[TILE_ROWS / TILE_M][2 * TILE_M * ((HEAD_DIM + 63) / 64 * 64)];
  qk::Rows rows[TILE_ROWS / TILE_M];
  QueryTerms query_terms[TILE_ROWS];
  int32_t run_level[TILE_ROWS], total_level[TILE_ROWS];
};
static_assert(sizeof(Workspace) <= WORKSPACE_BYTES, "the host must ask for a larger workspace");
static_assert(TILE_ROWS % TILE_M == 0, "a task is whole tiles of the gemm");

/* A few of a task's rows, which are multiplied together. */
struct Band { uint32_t first, height; };

template <int count> union Integers {
  int32_t at[count];
  Vector vectors[count / LANES];
};

XPU_FN float anchor_dot_of(const Token& query, const Token& anchor) {
  float sums[PIECES];
  for (int i = 0; i < PIECES; i++) sums[i] = piece_dot(query.at + 16 * i, anchor.at + 16 * i);
  for (int gap = 1; gap < PIECES; gap *= 2) {
    for (int i = 0; i + gap < PIECES; i += 2 * gap) sums[i] += sums[i + gap];
  }
  return sums[0];
}

/* A head's rows are far apart, and often in other cores' caches. */
enum { ROWS_AHEAD = 4 };
template <int operand, int type>
XPU_FN void prefetch_row(const Attention* p, const Task& task, uint32_t row) {
  Bytes start = row_address(p, operand, task.head, task.row + row);
  UNROLLED for (int i = 0; i < HEAD_DIM * element_size(type); i += 64)
    __builtin_prefetch(start + i, operand == OUT);
}

XPU_FN void quantize_queries(Workspace& work, const Attention* p, const Task& task, uint32_t rows) {
  Token anchor;
  if (NEEDS_SHIFT) load_token(anchor, FLOAT32, cached_anchor_address(p, task.head));
  for (uint32_t row = 0; row < rows; row++) {
    if (row + ROWS_AHEAD < rows) prefetch_row<Q, Q_TYPE>(p, task, row + ROWS_AHEAD);
    Token query;
    load_query(query, p, task.head, task.row + row);
    const float anchor_dot = NEEDS_SHIFT ? anchor_dot_of(query, anchor) : 0.0f;
    rotate(query);
    const uint32_t absmax = quantize(work.queries[row], query);
    work.query_terms[row] = query_terms_of(p->params, absmax, anchor_dot);
  }
  for (uint32_t first = 0; first < rows; first += TILE_M) {
    qk::Rows& tile = work.rows[first / TILE_M];
    for (uint32_t r = 0; r < TILE_M; r++)
      tile.lines[r] = work.queries[min_u32(first + r, rows - 1)];
    tile.workspace = work.prepared[first / TILE_M];
    qk::prepare(tile, HEAD_DIM, TILE_M);
  }
}

/* Meanwhile it prefetches the block's values. */
template <int M>
XPU_FN void compute_scores(float (*scores)[BLOCK], const Workspace& work, const Block& block,
                           Band band) {
  ROLLED for (int first = 0; first < BLOCK; first += qk::WIDTH) {
    Integers<qk::WIDTH> dots[M];
    const Vector* keys = (const Vector*)(block.keys + first * HEAD_DIM);
    Bytes ahead = (Bytes)block.values + 3 * first * HEAD_DIM / qk::WIDTH;
    qk::multiply<M, false>(*(Vector(*)[M][qk::WIDTH / LANES])dots, work.rows[band.first / TILE_M],
                           keys, HEAD_DIM, ahead);
    UNROLLED for (int r = 0; r < M; r++) {
      const QueryTerms query = work.query_terms[band.first + min_u32(r, band.height - 1)];
      const float scale = finite_scale(query.scale);
      VECTORISED for (int j = 0; j < qk::WIDTH; j++) {
        const float dot = dots[r].at[j] * block.terms[KEY_SCALE][first + j];
        scores[r][first + j] = score_of(dot, scale, query.shift, block.terms[VALUE_LOG][first + j]);
      }
    }
  }
}

/* A row's scores for the block that begins at the position `first`. */
XPU_FN void mask(float* scores, const Attention* p, Head head, uint32_t row, uint32_t first) {
  const int32_t visible = visible_to(p->params, head, row) - first;
  if (HAS_BIAS) {
    const int size = element_size(BIAS_TYPE);
    const uint32_t column = column_in_bias(head, first);
    Bytes bias = row_address(p, BIAS, head, row);
    if (column + BLOCK <= p->params->num_keys && p->params->strides[BIAS].key == size) {
      bias += (uint64_t)column * size;
      VECTORISED for (int j = 0; j < BLOCK; j++) {
        const uint32_t bits = decoded(BIAS_TYPE, read_element(BIAS_TYPE, bias + j * size));
        scores[j] = biased(scores[j], xpu_impl_float(bits));
      }
    } else {
      for (int j = 0; j < BLOCK && j < visible; j++)
        scores[j] = with_bias(p, bias, head, first + j, scores[j]);
    }
  }
  if (visible < BLOCK) {
    VECTORISED for (int j = 0; j < BLOCK; j++) scores[j] = j < visible ? scores[j] : -INFINITE;
  }
  const int32_t hidden = first_visible_to(head, row) - first;
  if (WINDOW && hidden > 0) {
    VECTORISED for (int j = 0; j < BLOCK; j++) scores[j] = j < hidden ? -INFINITE : scores[j];
  }
}

XPU_FN void mask_band(float (*scores)[BLOCK], const Attention* p, const Task& task, uint32_t index,
                      Band band) {
  const uint32_t first_row = task.row + band.first;
  const bool is_cut = visible_to(p->params, task.head, first_row) < index * BLOCK + BLOCK ||
                      first_visible_to(task.head, first_row + band.height - 1) > index * BLOCK;
  if (HAS_BIAS || is_cut) {
    for (uint32_t r = 0; r < band.height; r++)
      mask(scores[r], p, task.head, first_row + r, index * BLOCK);
  }
}

XPU_FN Piece larger(Piece a, Piece b) { return a > b ? a : b; }

XPU_FN float max_score_of(const float* scores) {
  Piece x = larger(larger(load<Piece>(scores), load<Piece>(scores + 16)),
                   larger(load<Piece>(scores + 32), load<Piece>(scores + 48)));
  x = larger(x, SHUFFLED(16, x, x, i ^ 8));
  x = larger(x, SHUFFLED(16, x, x, i ^ 4));
  x = larger(x, SHUFFLED(16, x, x, i ^ 2));
  return xpu_impl_max(x[0], x[1]);
}

XPU_FN void raise_level(Workspace& work, uint32_t row, int32_t level) {
  if (work.run_level[row] == level) return;
  Sums& run = work.run[row];
  const float rescale = rescaling(work.run_level[row] - level);
  VECTORISED for (int i = 0; i < HEAD_DIM; i++) run.values[i] *= rescale;
  run.all_weights *= rescale;
  work.run_level[row] = level;
}

/* Turns a row's scores into the codes of its weights, and adds the weights to the run's. */
XPU_FN void weigh(uint8_t* codes, Sums& run, const float* scores, const Block& block,
                  Scaling scaling) {
  VECTORISED for (int i = 0; i < 16; i++) {
    float total = 0.0f;
    UNROLLED for (int j = 0; j < BLOCK; j += 16) {
      const float weight = weight_of(scores[j + i], scaling.offset);
      total = xpu_impl_fma(weight, block.terms[VALUE_INVERSE][j + i], total);
      codes[j + i] = code_of(weight);
    }
    run.weights[i] = xpu_impl_fma(total, scaling.scale, run.weights[i]);
  }
}

/* The hardware cannot foresee which page comes next. */
XPU_FN void prefetch_bytes(Bytes page, uint32_t first, uint32_t end) {
  for (uint32_t offset = first; offset < end; offset += 64) __builtin_prefetch(page + offset);
}

/* M is the band's height, rounded up to an even number. `next` is the block to prefetch. */
template <int M>
__attribute__((noinline)) static void add_block(Workspace& work, const Attention* p,
                                                const Task& task, const Block& block,
                                                uint32_t index, Band band, Bytes next) {
  alignas(64) float scores[M][BLOCK];
  alignas(64) uint8_t codes[TILE_M][BLOCK], prepared[2 * TILE_M * BLOCK];
  if (PAGED && !band.first) prefetch_bytes(next, 0, BLOCK_BYTES / 2);
  compute_scores<M>(scores, work, block, band);
  if (PAGED && !band.first) prefetch_bytes(next, BLOCK_BYTES / 2, BLOCK_BYTES);
  mask_band(scores, p, task, index, band);

  Scaling scalings[M];
  UNROLLED for (int r = 0; r < M; r++)
    scalings[r] = scaling_of(max_score_of(scores[r]), work.run_level[band.first + r]);
  pv::Rows rows = {.workspace = prepared};
  for (uint32_t r = 0; r < TILE_M; r++) rows.lines[r] = codes[min_u32(r, band.height - 1)];
  ROLLED for (uint32_t r = 0; r < band.height; r++) {
    raise_level(work, band.first + r, scalings[r].level);
    weigh(codes[r], work.run[band.first + r], scores[r], block, scalings[r]);
  }

  pv::prepare(rows, BLOCK, TILE_M);
  ROLLED for (int first = 0; first < HEAD_DIM; first += pv::WIDTH) {
    Integers<pv::WIDTH> products[M];
    const Vector* values = (const Vector*)(block.values + first * BLOCK);
    pv::multiply<M, false>(*(Vector(*)[M][VALUE_VECTORS])products, rows, values, BLOCK, next);
    UNROLLED for (int r = 0; r < M; r++) {
      float* sums = work.run[band.first + r].values + first;
      VECTORISED for (int i = 0; i < pv::WIDTH; i++)
        sums[i] = xpu_impl_fma(products[r].at[i], scalings[r].scale, sums[i]);
    }
  }
}

/* A head of 32 took two fifths longer on AMX than on VNNI, with half of each tile empty. */
#if defined(__AMX_INT8__) && HEAD_DIM % 64 == 0
#include "attention/cpu/amx_block.h"
#endif

/* A row's total keeps its weight as the first of the 16. */
XPU_FN void add_run(Workspace& work, uint32_t row, bool is_first) {
  Sums &run = work.run[row], &total = work.total[row];
  const auto eight = run.all_weights.even + run.all_weights.odd;
  const auto four = eight.even + eight.odd;
  const float weight = (four.x + four.y) + (four.z + four.w);
  if (is_first) {
    total = run;
    total.weights[0] = weight;
    work.total_level[row] = work.run_level[row];
    return;
  }
  const Join join = join_of(work.total_level[row], work.run_level[row]);
  VECTORISED for (int i = 0; i < HEAD_DIM; i++)
    total.values[i] = joined(join, total.values[i], run.values[i]);
  total.weights[0] = joined(join, total.weights[0], weight);
  work.total_level[row] = join.level;
}

XPU_FN void store_row(const Workspace& work, const Attention* p, const Task& task, uint32_t row) {
  const float* sums = work.total[row].values;
  const QueryTerms query = work.query_terms[row];
  const float weight = with_fault(work.total[row].weights[0], query.scale);
  const int32_t level = work.total_level[row];
  if (split_of(task.head)) {
    float* partial = partial_of(p, task.head, task.row + row, task.first_block / RUN);
    __builtin_memcpy(partial, sums, 4 * HEAD_DIM);
    partial[PARTIAL_WEIGHT] = weight;
    partial[PARTIAL_LEVEL] = xpu_impl_float(level);
    if (HAS_SINKS) partial[PARTIAL_SHIFT] = query.shift;
    return;
  }
  const float inverse_weight =
      inverse_of(with_sink(p, task.head, task.row + row, weight, level, query.shift));
  Bytes to = row_address(p, OUT, task.head, task.row + row);
  VECTORISED for (int i = 0; i < HEAD_DIM; i++) store_mean(to, i, sums[i], inverse_weight);
}

XPU_FN const Block& fetch(Workspace& work, const Attention* p, Head head, uint32_t index) {
  if (FUSED) {
    quantize_block(work.block, p, head, index);
    return work.block;
  }
  Bytes block = block_address(p, head, index);
  if ((uint64_t)block % alignof(Vector) == 0) return *(const Block*)block;
  __builtin_memcpy(&work.block, block, BLOCK_BYTES); /* The cache is an array of NumPy's, say. */
  return work.block;
}

XPU_FN void add_block_to_rows(Workspace& work, const Attention* p, const Task& task, uint32_t index,
                              uint32_t rows) {
  const Block& block = fetch(work, p, task.head, index);
#ifdef MIN_AMX_ROWS
  if (rows >= MIN_AMX_ROWS) return add_block_on_tiles(work, p, task, block, index, rows);
#endif
  Bytes next = PAGED ? block_address(p, task.head, min_u32(index + 1, task.end_block - 1))
                     : (Bytes)(&block + 1);
  for (uint32_t first = 0; first < rows; first += TILE_M) {
    const Band band = {first, min_u32(TILE_M, rows - first)};
    const uint32_t last_row = task.row + first + band.height - 1;
    if (visible_to(p->params, task.head, last_row) <= index * BLOCK) continue;
    if (first_block_seen(task.head, task.row + first) > index) break;
    if (band.height > 4) add_block<6>(work, p, task, block, index, band, next);
    else if (band.height > 2) add_block<4>(work, p, task, block, index, band, next);
    else add_block<2>(work, p, task, block, index, band, next);
  }
}

XPU_FN void run_task(Workspace& work, const Attention* p, const Task& task) {
  const uint32_t rows = min_u32(TILE_ROWS, num_rows(p->params, task.head) - task.row);
  if (PAGED) prefetch_bytes(block_address(p, task.head, task.first_block), 0, BLOCK_BYTES);
  quantize_queries(work, p, task, rows);
#ifdef MIN_AMX_ROWS
  if (rows >= MIN_AMX_ROWS) configure_tiles();
#endif
  for (uint32_t start = task.first_block; start < task.end_block; start = end_of_run(start)) {
    for (uint32_t row = 0; row < cdiv(rows, 2) * 2; row++) {
      work.run[row] = {};
      work.run_level[row] = LOWEST_LEVEL;
    }
    for (uint32_t index = start; index < min_u32(end_of_run(start), task.end_block); index++)
      add_block_to_rows(work, p, task, index, rows);
    for (uint32_t row = 0; row < rows; row++) add_run(work, row, start == task.first_block);
  }
#ifdef MIN_AMX_ROWS
  if (rows >= MIN_AMX_ROWS) release_tiles();
#endif
  for (uint32_t row = 0; row < rows; row++) {
    if (row + 2 * ROWS_AHEAD < rows && !split_of(task.head))
      prefetch_row<OUT, OUT_TYPE>(p, task, row + 2 * ROWS_AHEAD);
    store_row(work, p, task, row);
  }
}

KERNEL(const Params params) {
  const Attention p = ATTENTION;
  const uint64_t thread = xpu_impl_item().group->thread;
  Workspace& work = *(Workspace*)(p.base[WORKSPACE] + thread * WORKSPACE_BYTES);
  const uint32_t num_tasks = num_attend_tasks(&p), group = xpu_group_id(0);
  const uint32_t end = share_begin(&params, num_tasks, group + 1);
  for (uint32_t index = share_begin(&params, num_tasks, group); index < end; index++) {
    const Task task = task_at(&p, index);
    if (task.first_block < task.end_block) run_task(work, &p, task);
  }
}
