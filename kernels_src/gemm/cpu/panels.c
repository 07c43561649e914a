/* A gemm on a CPU, with a tile of TILE_M by STRIP sums in registers.
 *
 * A task packs PANELS panels of b into a room of its own, small enough for L2, and takes its share
 * of the rows past them. In a packed strip, each lane holds four bytes of one column, so four bytes of
 * a row are broadcast straight from a. Along the depth b's bytes lie side by side, or if ACROSS, those
 * of neighbouring columns do.
 */
#include "gemm/gemm.h"
#include "gemm/cpu/vectors.h"
#include "gemm/cpu/panel.h"

#define TILE_M (VNNI ? 6 : 4)
#define VECTORS (VNNI ? 4 : 2)
#define STRIP (VECTORS * LANES)

typedef XPU_GLOBAL Vector* Packed;

/* A strip has VECTORS vectors for each word of the depth, which is padded to whole vectors. */
XPU_FN uint64_t strip_size(uint32_t depth) { return (uint64_t)cdiv(depth, VECTOR_BYTES) * STRIP; }
XPU_FN Packed lanes_of(Packed packed, uint32_t across, uint32_t depth) {
  return packed + across / STRIP * strip_size(depth) + across % STRIP / LANES;
}

#if ACROSS
XPU_FN Vector spread(Bytes p, uint32_t count) {
  if (count >= LANES) return SIZED(convert_uint, LANES)(SIZED(vload, LANES)(0, p));
  union { Vector whole; SIZED(uchar, LANES) bytes; } some = {load_some(p, count)};
  return SIZED(convert_uint, LANES)(some.bytes);
}

XPU_FN void pack(Packed packed, const Gemm* p, Spot corner, uint32_t columns) {
  const uint32_t depth = p->params->k;
  const int64_t pitch = p->params->of[B].k;
  Bytes from = column_address(p, B, corner.batch, corner.column);
  for (uint32_t k = 0; k < depth; k += 4) {
    for (uint32_t across = 0; across < columns; across += LANES) {
      Vector words = FLIP;
      UNROLLED for (int i = 0; i < 4; i++) {
        Bytes line = from + min_u32(k + i, depth - 1) * pitch + across;
        if (across % 64 == 0) prefetch_l2(line + 16 * pitch);
        words ^= spread(line, columns - across) << 8 * i;
      }
      lanes_of(packed, across, depth)[k / 4 * VECTORS] = words;
    }
  }
}
#else
XPU_FN void pack(Packed packed, const Gemm* p, Spot corner, uint32_t columns) {
  const uint32_t depth = p->params->k;
  for (uint32_t across = 0; across < columns; across += LANES) {
    for (uint32_t k = 0; k < depth; k += VECTOR_BYTES) {
      Vector v[LANES], next[LANES];
      UNROLLED for (int j = 0; j < LANES; j++) {
        Bytes from = column_address(p, B, corner.batch, corner.column + across + j) + k;
        prefetch_l2(from + LANES * p->params->of[B].n);
        v[j] = load_some(from, depth - k) ^ FLIP;
      }
      UNROLLED for (int round = 1; round < LANES; round *= 2) { /* a transposition */
        UNROLLED for (int j = 0; j < LANES / 2; j++)
          next[j] = evens(v[2 * j], v[2 * j + 1]), next[j + LANES / 2] = odds(v[2 * j], v[2 * j + 1]);
        UNROLLED for (int j = 0; j < LANES; j++) v[j] = next[j];
      }
      UNROLLED for (int j = 0; j < LANES; j++) lanes_of(packed, across, depth)[(k / 4 + j) * VECTORS] = v[j];
    }
  }
}
#endif

XPU_FN uint32_t last_word(Bytes p, uint32_t count) {
  return p[0] | (count > 1 ? p[1] << 8 : 0) | (count > 2 ? p[2] << 16 : 0);
}

#define ADD_WORDS(word)                                                                  \
  UNROLLED for (int r = 0; r < TILE_M; r++) {                                         \
    Vector broadcast = (Vector)(word);                                                   \
    UNROLLED for (int v = 0; v < VECTORS; v++) tile[r][v] = dots(tile[r][v], broadcast, strip[v]); \
  }

/* Meanwhile it prefetches three rows from `next` on. */
XPU_FN void multiply(Sums* sums, uint32_t first, Bytes* rows, const uint32_t* excess, Packed strip,
                     uint32_t depth, Bytes next) {
  Vector tile[TILE_M][VECTORS];
  UNROLLED for (int r = 0; r < TILE_M; r++) {
    UNROLLED for (int v = 0; v < VECTORS; v++) tile[r][v] = (Vector)(0 - excess[r]);
  }
  uint64_t k = 0;
  for (; k + 16 <= depth; k += 16, next += 48) {
    prefetch_l2(next);
    UNROLLED for (int i = 0; i < 16; i += 4, strip += VECTORS) ADD_WORDS(*(XPU_GLOBAL LooseWord*)(rows[r] + k + i))
  }
  for (; k + 4 <= depth; k += 4, strip += VECTORS) ADD_WORDS(*(XPU_GLOBAL LooseWord*)(rows[r] + k))
  if (k < depth) ADD_WORDS(last_word(rows[r] + k, depth - k))
  UNROLLED for (int r = 0; r < TILE_M; r++) {
    UNROLLED for (int v = 0; v < VECTORS; v++) sums[r].vectors[first + v] = tile[r][v];
  }
}

XPU_FN void run_task(const Gemm* p, Packed packed, Spot corner, uint32_t end) {
  const uint32_t depth = p->params->k, columns = min_u32(PANELS * PANEL, p->params->n - corner.column);
  Panel panels[PANELS];
  pack(packed, p, corner, columns);
  for (uint32_t i = 0; i * PANEL < columns; i++, corner.column += PANEL) open_panel(&panels[i], p, corner);

  for (uint32_t top = corner.row; top < end; top += TILE_M) {
    Bytes rows[TILE_M];
    uint32_t excess[TILE_M];
    for (int r = 0; r < TILE_M; r++) {
      rows[r] = row_address(p, A, corner.batch, top + r);
      excess[r] = excess_of(rows[r], depth);
    }
    for (uint32_t i = 0; i * PANEL < columns; i++) {
      Sums sums[TILE_M];
      for (uint32_t r = 0; r < min_u32(TILE_M, end - top); r++) prefetch_row(p, &panels[i], corner.batch, top + r);
      for (uint32_t across = 0; across < panels[i].inside; across += STRIP)
        multiply(sums, across / LANES, rows, excess, lanes_of(packed, i * PANEL + across, depth), depth,
                 row_address(p, A, corner.batch, top + TILE_M + i % 2 * 3));
      for (uint32_t r = 0; r < min_u32(TILE_M, end - top); r++)
        finish_row(p, &panels[i], corner.batch, top + r, &sums[r]);
    }
  }
}

KERNEL(const Params params) {
  allow_assembly();
  const Gemm p = GEMM;
  Packed packed = (Packed)(p.base[SPARE] + (uint64_t)xpu_group_id(0) * PANELS * PANEL * cdiv(params.k, 64) * 64);
  const uint32_t share = cdiv(params.m, params.row_tasks * TILE_M) * TILE_M;
  const uint64_t blocks = cdiv(params.n, PANELS * PANEL), count = params.batches * blocks * params.row_tasks;
  for (uint64_t i = xpu_group_id(0); i < count; i += xpu_num_groups(0)) {
    Spot corner = {i / params.row_tasks / blocks, i % params.row_tasks * share, i / params.row_tasks % blocks * PANELS * PANEL};
    if (corner.row < params.m) run_task(&p, packed, corner, min_u32(corner.row + share, params.m));
  }
}
