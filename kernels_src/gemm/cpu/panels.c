/* A gemm on a CPU. A task packs up to 4 panels of b into its thread's room, small enough for L2, and
 * takes its share of the rows past them. Along K b's bytes lie side by side, or if ACROSS, those of
 * neighbouring columns do.
 */
#include "gemm/gemm.h"
#include "gemm/cpu/vectors.h"
#include "gemm/cpu/tile.h"
#include "gemm/cpu/panel.h"

/* K is padded to whole vectors. */
XPU_FN Vector* lanes_of(Vector* packed, uint32_t across, uint32_t depth) {
  return packed + (uint64_t)(across / STRIP) * cdiv(depth, VECTOR_BYTES) * STRIP + across % STRIP / LANES;
}

XPU_FN void put_words(Vector* to, Vector first, Vector second) {
  first ^= FLIP, second ^= FLIP;
  arrange(first, second);
  to[0] = first, to[VECTORS] = second;
}

#if ACROSS
XPU_FN Vector spread(Bytes p, uint32_t count) {
  typedef VectorOf<uint8_t, LANES> Few;
  if (count >= LANES) return __builtin_convertvector(load<Few>(p), Vector);
  const Vector some = load_some(p, count);
  return __builtin_convertvector(load<Few>(&some), Vector);
}

XPU_FN void pack(Vector* packed, const Gemm* p, Spot corner, uint32_t columns) {
  const uint32_t depth = p->params->k;
  const int64_t pitch = p->params->of[B].k;
  Bytes from = column_address(p, B, corner.batch, corner.column);
  for (uint32_t k = 0; k < depth; k += 8) {
    for (uint32_t across = 0; across < columns; across += LANES) {
      Vector words[2] = {};
      UNROLLED for (int i = 0; i < 8; i++) {
        Bytes line = from + min_u32(k + i, depth - 1) * pitch + across;
        if (across % 64 == 0) prefetch_l2(line + 16 * pitch);
        words[i / 4] |= spread(line, columns - across) << 8 * (i % 4);
      }
      put_words(lanes_of(packed, across, depth) + k / 4 * VECTORS, words[0], words[1]);
    }
  }
}
#else
XPU_FN void pack(Vector* packed, const Gemm* p, Spot corner, uint32_t columns) {
  const uint32_t depth = p->params->k;
  const int64_t ahead = LANES * p->params->of[B].n;
  for (uint32_t across = 0; across < columns; across += LANES) {
    Bytes lines[LANES];
    UNROLLED for (int j = 0; j < LANES; j++) lines[j] = column_address(p, B, corner.batch, corner.column + across + j);
    Vector* to = lanes_of(packed, across, depth);
    ROLLED for (uint32_t k = 0; k < depth; k += VECTOR_BYTES, to += STRIP) {
      Vector v[LANES];
      if (k + VECTOR_BYTES <= depth) {
        UNROLLED for (int j = 0; j < LANES; j++) prefetch_l2(lines[j] + k + ahead), v[j] = load<Vector>(lines[j] + k);
      } else {
        Vector tails[LANES];
        ROLLED for (int j = 0; j < LANES; j++) tails[j] = load_some(lines[j] + k, depth - k);
        UNROLLED for (int j = 0; j < LANES; j++) v[j] = tails[j];
      }
      transpose(v);
      UNROLLED for (int j = 0; j < LANES; j += 2) put_words(to + j * VECTORS, v[j], v[j + 1]);
    }
  }
}
#endif

/* Packing has just brought the columns into the cache. */
XPU_FN void measure(Panel* panel, const Gemm* p, Spot corner) {
  Sums squares = {};
  const uint32_t depth = p->params->k;
  for (uint32_t k = 0; ACROSS && k < depth; k++) {
    Bytes line = column_address(p, B, corner.batch, corner.column) + k * p->params->of[B].k;
    VECTORISED for (uint32_t j = 0; j < panel->inside; j++) {
      const uint32_t code = decoded(SIGNED2 ? INT8 : UINT8, line[j]);
      squares.at[j] += code * code;
    }
  }
  for (uint32_t j = 0; !ACROSS && j < panel->inside; j++) {
    Bytes line = column_address(p, B, corner.batch, corner.column + j);
    Vector sums = 0;
    for (uint32_t k = 0; k < depth; k += VECTOR_BYTES) sums = add_squares(sums, load_some(line + k, depth - k));
    squares.at[j] = total(sums);
  }
  measure_panel(panel, &squares);
}

template <int M>
__attribute__((noinline)) static void sum_panel(Sums* sums, const Rows& rows, Vector* packed, uint32_t columns, uint32_t depth, Bytes next) {
  for (uint32_t across = 0; across < columns; across += STRIP) {
    Vector tile[M][VECTORS];
    multiply<M>(tile, rows, lanes_of(packed, across, depth), depth, next);
    UNROLLED for (int r = 0; r < M; r++) {
      UNROLLED for (int v = 0; v < VECTORS; v++) sums[r].vectors[across / LANES + v] = tile[r][v];
    }
  }
}

XPU_FN void run_task(const Gemm& p, uint32_t task) {
  const Params& params = *p.params;
  const uint32_t depth = params.k, share = cdiv(params.m, params.row_tasks * TILE_M) * TILE_M;
  const uint32_t width = params.panels * PANEL, block = task / params.row_tasks, blocks = cdiv(params.n, width);
  Spot corner = {block / blocks, task % params.row_tasks * share, block % blocks * width};
  if (corner.row >= params.m) return;
  const uint32_t end = min_u32(corner.row + share, params.m), columns = min_u32(width, params.n - corner.column);

  const uint64_t padded = cdiv(depth, 64) * 64;
  Rows rows;
  rows.room = p.base[SPARE] + xpu_impl_item().group->thread * (width + 2 * TILE_M) * padded;
  Vector* packed = (Vector*)(rows.room + 2 * TILE_M * padded);
  pack(packed, &p, corner, columns);
  Panel panels[4];
  for (uint32_t i = 0; i * PANEL < columns; i++, corner.column += PANEL) {
    open_panel(&panels[i], &p, corner);
    if (MEASURES) measure(&panels[i], &p, corner);
  }

  for (uint32_t top = corner.row; top < end; top += TILE_M) {
    const uint32_t height = min_u32(TILE_M, end - top);
    for (int r = 0; r < TILE_M; r++) rows.lines[r] = row_address(&p, A, corner.batch, top + r);
    prepare(rows, depth);
    ROLLED for (uint32_t i = 0; i * PANEL < columns; i++) {
      Sums sums[TILE_M];
      for (uint32_t r = 0; r < height; r++) prefetch_row(&p, &panels[i], corner.batch, top + r);
      (height > 4 ? sum_panel<6> : height > 2 ? sum_panel<4> : sum_panel<2>)(
          sums, rows, lanes_of(packed, i * PANEL, depth), panels[i].inside, depth,
          row_address(&p, A, corner.batch, top + TILE_M + i % 2 * 3));
      ROLLED for (uint32_t r = 0; r < height; r++) finish_row(&p, &panels[i], corner.batch, top + r, &sums[r]);
    }
  }
}

KERNEL(const Params params) {
  const Gemm p = GEMM;
  const uint64_t tasks = (uint64_t)params.batches * cdiv(params.n, params.panels * PANEL) * params.row_tasks;
  const uint32_t end = tasks * (xpu_group_id(0) + 1) / xpu_num_groups(0);
  for (uint32_t task = tasks * xpu_group_id(0) / xpu_num_groups(0); task < end; task++) run_task(p, task);
}
