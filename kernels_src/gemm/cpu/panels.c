/* A gemm on a CPU. A task packs a few panels of b into its thread's workspace, small enough for
 * L2, and takes its share of the rows past them. With IN_PLACE, b is a Weight that the tile takes
 * as it is: the first rows stream it from memory. With AMX, amx_bands.h takes a task
 * that has more than a few rows.
 */
#include "gemm/gemm.h"
#include "gemm/cpu/vectors.h"
#include "gemm/cpu/nibbles.h"
#if IN_PLACE && PACKED == NIBBLES
#include "gemm/cpu/nibble_tile.h"
#else
#ifdef __AMX_INT8__
#define VECTORS 2 /* Its tiles take 32 columns at a time, and so read a strip from end to end. */
#endif
#include "gemm/cpu/tile.h"
#include "gemm/cpu/pack.h"
#endif
#include "gemm/cpu/panel.h"

#ifdef __AMX_INT8__
enum { MAX_PANELS = 8, ROW_MULTIPLE = 32, WORKSPACE_ROWS = 32 };
#if !(IN_PLACE && PACKED == NIBBLES)
#include "gemm/cpu/amx_bands.h"
#endif
#else
enum { MAX_PANELS = 4, ROW_MULTIPLE = TILE_M, WORKSPACE_ROWS = 2 * TILE_M };
#if IN_PLACE && PACKED != NIBBLES && HAS_DOT4 && !defined(__ARM_FEATURE_MATMUL_INT8)
#include "gemm/cpu/few_rows.h"
#endif
#endif

/* Packing has just brought the columns into the cache. */
XPU_FN void find_norms(Panel* panel, const Gemm* gemm, Coord origin) {
  Sums squares = {};
  const uint32_t depth = gemm->params->k;
  for (uint32_t k = 0; N_MAJOR && k < depth; k++) {
    Bytes line =
        column_address(gemm, B, origin.batch, origin.column) + k * gemm->params->strides[B].k;
    VECTORISED for (uint32_t j = 0; j < panel->width; j++) {
      const uint32_t code = decoded(B_SIGNED ? INT8 : UINT8, line[j]);
      squares.at[j] += code * code;
    }
  }
  for (uint32_t j = 0; !N_MAJOR && j < panel->width; j++) {
    Bytes line = column_address(gemm, B, origin.batch, origin.column + j);
    Vector sums = 0;
    for (uint32_t k = 0; k < depth; k += VECTOR_BYTES)
      sums = add_squares(sums, load_partial(line + k, depth - k));
    squares.at[j] = reduce_add(sums);
  }
  finish_terms(panel, &squares);
}

XPU_FN Vector* strip_at(Vector* first, uint64_t column, uint32_t depth) {
  if (IN_PLACE && PACKED == NIBBLES)
    return (Vector*)nibbles_at((Bytes)first, column, depth / BLOCK).words;
  return first + column * cdiv(depth, VECTOR_BYTES);
}

template <int M, bool streams>
__attribute__((noinline)) static void sum_panel(Sums* sums, const Rows& rows, Vector* packed,
                                                uint32_t columns, uint32_t depth, Bytes next) {
  for (uint32_t column = 0; column < columns; column += STRIP) {
    Vector tile[M][VECTORS];
    multiply<M, streams>(tile, rows, strip_at(packed, column, depth), depth, next);
    if (GROUPED) next += STRIP * depth / 4;
    UNROLLED for (int r = 0; r < M; r++) {
      UNROLLED for (int v = 0; v < VECTORS; v++) sums[r].vectors[column / LANES + v] = tile[r][v];
    }
  }
}

/* The first rows of a task also prefetch the weight. */
XPU_FN auto microkernel_for(uint32_t height, int is_first) {
#if IN_PLACE && !defined(__ARM_FEATURE_MATMUL_INT8) /* smmla takes rows in pairs. */
  if (height == 1) return sum_panel<1, true>;
#endif
  if (height <= 4) return height > 2 ? sum_panel<4, IN_PLACE> : sum_panel<2, IN_PLACE>;
  return is_first ? sum_panel<6, IN_PLACE> : sum_panel<6, false>;
}

#ifdef MAX_FEW_ROWS
XPU_FN void run_few_rows(const Gemm* gemm, const Panel* panels, uint32_t columns, Coord origin,
                         uint32_t height, Vector* packed) {
  const uint32_t depth = gemm->params->k;
  Bytes lines[MAX_FEW_ROWS];
  uint32_t excess[MAX_FEW_ROWS];
  ROLLED for (int r = 0; r < MAX_FEW_ROWS; r++)
    lines[r] = row_address(gemm, A, origin.batch, origin.row + r);
  const uint32_t padded_height = cdiv(height, TILE_M) * TILE_M;
  ROLLED for (uint32_t r = 0; r < padded_height; r += TILE_M)
    find_excess<TILE_M>(excess + r, lines + r, depth);
  ROLLED for (uint32_t i = 0; i * PANEL < columns; i++) {
    Sums sums[MAX_FEW_ROWS];
    ROLLED for (uint32_t r = 0; r < padded_height; r++) {
      UNROLLED for (int v = 0; v < PANEL / LANES; v++) sums[r].vectors[v] = 0 - excess[r];
    }
    add_few_rows(sums, lines, height, strip_at(packed, i * PANEL, depth), panels[i].width, depth);
    ROLLED for (uint32_t r = 0; r < height; r++)
      finish_row(gemm, &panels[i], origin.batch, origin.row + r, &sums[r]);
  }
}
#endif

/* With GROUPED, a task takes all the rows of a block. They are so few that waiting for the weight
 * would take as long as they do, so the later ones prefetch that of the next task. */
XPU_FN void run_task(Gemm gemm, uint32_t task) {
  const Params& params = *gemm.params;
  const uint32_t depth = params.k;
  const uint32_t task_n = params.panels * PANEL;
#if GROUPED
  const uint32_t task_m = params.grouping->block_rows;
  Coord origin = open_tile(&gemm, task_m, task_n, task);
#else
  const uint32_t task_m = cdiv(params.m, params.row_tasks * ROW_MULTIPLE) * ROW_MULTIPLE;
  const uint32_t block = task / params.row_tasks;
  const uint32_t blocks = cdiv(params.n, task_n);
  Coord origin = {block / blocks, task % params.row_tasks * task_m, block % blocks * task_n};
#endif
  if (origin.row >= end_row(&gemm)) return;
  const uint32_t end = min_u32(origin.row + task_m, end_row(&gemm));
  const uint32_t columns = min_u32(task_n, params.n - origin.column);

  const uint64_t padded = cdiv(depth, 64) * 64;
  Rows rows;
  const uint32_t workspace_lines = (IN_PLACE ? 0 : task_n) + WORKSPACE_ROWS;
  rows.workspace = gemm.base[WORKSPACE] + xpu_impl_item().group->thread * workspace_lines * padded;
#if IN_PLACE
  Vector* packed = strip_at((Vector*)gemm.base[B], origin.column, depth);
#else
  Vector* packed = (Vector*)(rows.workspace + WORKSPACE_ROWS * padded);
  pack(packed, &gemm, origin, columns);
#endif
  const uint64_t pitch = PACKED == NIBBLES ? depth / BLOCK * (BLOCK / 2 + 2) : depth;
  Bytes next_weight = gemm.base[B] + (origin.column + columns) * pitch;
  const Bytes next_end = next_weight + columns * pitch;
  Panel panels[MAX_PANELS];
  for (uint32_t i = 0; i * PANEL < columns; i++, origin.column += PANEL) {
    open_panel(&panels[i], &gemm, origin);
    if (COLUMN_NORMS) find_norms(&panels[i], &gemm, origin);
    else if (FILTERED) finish_terms(&panels[i], nullptr);
  }

#ifdef MIN_AMX_ROWS
  if (end - origin.row >= MIN_AMX_ROWS)
    return run_bands(&gemm, panels, columns, origin, end, packed, (Vector*)rows.workspace);
#endif
#ifdef MAX_FEW_ROWS
  const uint32_t num_rows = end - origin.row;
  if (num_rows > TILE_M && num_rows <= MAX_FEW_ROWS && depth % 16 == 0)
    return run_few_rows(&gemm, panels, columns, origin, num_rows, packed);
#endif
  for (uint32_t top = origin.row; top < end; top += TILE_M) {
    const uint32_t height = min_u32(TILE_M, end - top);
    for (int r = 0; r < TILE_M; r++) rows.lines[r] = row_address(&gemm, A, origin.batch, top + r);
    prepare(rows, depth, height);
    ROLLED for (uint32_t i = 0; i * PANEL < columns; i++) {
      Sums sums[TILE_M];
      for (uint32_t r = 0; r < height; r++) prefetch_row(&gemm, &panels[i], origin.batch, top + r);
      Bytes next = row_address(&gemm, A, origin.batch, top + TILE_M + i % 2 * 3);
      Vector* strip = strip_at(packed, i * PANEL, depth);
      if (GROUPED && PACKED && top > origin.row && next_weight < next_end) {
        next = next_weight;
        next_weight += PANEL * depth / 4;
      } else if (GROUPED) {
        next = (Bytes)strip;
      }
      microkernel_for(height, top == origin.row)(sums, rows, strip, panels[i].width, depth, next);
      ROLLED for (uint32_t r = 0; r < height; r++)
        finish_row(&gemm, &panels[i], origin.batch, top + r, &sums[r]);
    }
  }
}

KERNEL(const Params params) {
  const Gemm gemm = GEMM;
#if GROUPED
  const uint64_t tasks = tile_count(&params, params.grouping->block_rows, params.panels * PANEL);
#else
  const uint64_t tasks =
      (uint64_t)params.batches * cdiv(params.n, params.panels * PANEL) * params.row_tasks;
#endif
  const uint32_t end = tasks * (xpu_group_id(0) + 1) / xpu_num_groups(0);
  for (uint32_t task = tasks * xpu_group_id(0) / xpu_num_groups(0); task < end; task++)
    run_task(gemm, task);
}
