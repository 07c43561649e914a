/* A product on a CPU, with a tile of TILE_ROWS by STRIP sums in registers.
 *
 * A task packs PANELS panels of b into a room of its own, small enough for L2, and takes its share
 * of the rows past them. In a packed strip, each lane holds four bytes of one column, so four bytes of
 * a row are broadcast straight from a. Along the depth b's bytes lie side by side, or if ACROSS, those
 * of neighbouring columns do.
 */
#include "products/product.h"
#include "products/cpu/vectors.h"
#include "products/cpu/panel.h"

#define TILE_ROWS (VNNI ? 6 : 4)
#define VECTORS (VNNI ? 4 : 2)
#define STRIP (VECTORS * LANES)

typedef XPU_GLOBAL Vector* Packed;

/* A strip has VECTORS vectors for each word of the depth, which is padded to whole vectors. */
XPU_FN uint64_t strip_size(uint32_t depth) { return (uint64_t)pieces_in(depth, VECTOR_BYTES) * STRIP; }
XPU_FN Packed lanes_of(Packed packed, uint32_t across, uint32_t depth) {
  return packed + across / STRIP * strip_size(depth) + across % STRIP / LANES;
}

#if ACROSS
XPU_FN Vector spread(Bytes p, uint32_t count) {
  if (count >= LANES) return SIZED(convert_uint, LANES)(SIZED(vload, LANES)(0, p));
  union { Vector whole; SIZED(uchar, LANES) bytes; } some = {load_some(p, count)};
  return SIZED(convert_uint, LANES)(some.bytes);
}

XPU_FN void pack(Packed packed, const Product* p, Spot corner, uint32_t columns) {
  const uint32_t depth = p->shape->depth;
  const int64_t pitch = p->shape->of[B].depth;
  Bytes from = column_address(p, B, corner.batch, corner.column);
  for (uint32_t k = 0; k < depth; k += 4) {
    for (uint32_t across = 0; across < columns; across += LANES) {
      Vector words = FLIP;
      UNROLLED for (int i = 0; i < 4; i++) {
        Bytes line = from + least(k + i, depth - 1) * pitch + across;
        if (across % 64 == 0) ask_for(line + 16 * pitch);
        words ^= spread(line, columns - across) << 8 * i;
      }
      lanes_of(packed, across, depth)[k / 4 * VECTORS] = words;
    }
  }
}
#else
XPU_FN void pack(Packed packed, const Product* p, Spot corner, uint32_t columns) {
  const uint32_t depth = p->shape->depth;
  for (uint32_t across = 0; across < columns; across += LANES) {
    for (uint32_t k = 0; k < depth; k += VECTOR_BYTES) {
      Vector v[LANES], next[LANES];
      UNROLLED for (int j = 0; j < LANES; j++) {
        Bytes from = column_address(p, B, corner.batch, corner.column + across + j) + k;
        ask_for(from + LANES * p->shape->of[B].column);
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
  UNROLLED for (int r = 0; r < TILE_ROWS; r++) {                                         \
    Vector broadcast = (Vector)(word);                                                   \
    UNROLLED for (int v = 0; v < VECTORS; v++) tile[r][v] = dots(tile[r][v], broadcast, strip[v]); \
  }

/* Meanwhile it prefetches three rows from `next` on. */
XPU_FN void multiply(Sums* sums, uint32_t first, Bytes* rows, const uint32_t* excess, Packed strip,
                     uint32_t depth, Bytes next) {
  Vector tile[TILE_ROWS][VECTORS];
  UNROLLED for (int r = 0; r < TILE_ROWS; r++) {
    UNROLLED for (int v = 0; v < VECTORS; v++) tile[r][v] = (Vector)(0 - excess[r]);
  }
  uint64_t k = 0;
  for (; k + 16 <= depth; k += 16, next += 48) {
    ask_for(next);
    UNROLLED for (int i = 0; i < 16; i += 4, strip += VECTORS) ADD_WORDS(*(XPU_GLOBAL LooseWord*)(rows[r] + k + i))
  }
  for (; k + 4 <= depth; k += 4, strip += VECTORS) ADD_WORDS(*(XPU_GLOBAL LooseWord*)(rows[r] + k))
  if (k < depth) ADD_WORDS(last_word(rows[r] + k, depth - k))
  UNROLLED for (int r = 0; r < TILE_ROWS; r++) {
    UNROLLED for (int v = 0; v < VECTORS; v++) sums[r].vectors[first + v] = tile[r][v];
  }
}

XPU_FN void run_task(const Product* p, Packed packed, Spot corner, uint32_t end) {
  const uint32_t depth = p->shape->depth, columns = least(PANELS * PANEL, p->shape->columns - corner.column);
  Panel panels[PANELS];
  pack(packed, p, corner, columns);
  for (uint32_t i = 0; i * PANEL < columns; i++, corner.column += PANEL) open_panel(&panels[i], p, corner);

  for (uint32_t top = corner.row; top < end; top += TILE_ROWS) {
    Bytes rows[TILE_ROWS];
    uint32_t excess[TILE_ROWS];
    for (int r = 0; r < TILE_ROWS; r++) {
      rows[r] = row_address(p, A, corner.batch, top + r);
      excess[r] = excess_of(rows[r], depth);
    }
    for (uint32_t i = 0; i * PANEL < columns; i++) {
      Sums sums[TILE_ROWS];
      for (uint32_t r = 0; r < least(TILE_ROWS, end - top); r++) ask_for_row(p, &panels[i], corner.batch, top + r);
      for (uint32_t across = 0; across < panels[i].inside; across += STRIP)
        multiply(sums, across / LANES, rows, excess, lanes_of(packed, i * PANEL + across, depth), depth,
                 row_address(p, A, corner.batch, top + TILE_ROWS + i % 2 * 3));
      for (uint32_t r = 0; r < least(TILE_ROWS, end - top); r++)
        finish_row(p, &panels[i], corner.batch, top + r, &sums[r]);
    }
  }
}

XPU_IMPL_SIZED_KERNEL(1) product(PRODUCT_PARAMETERS) {
  allow_assembly();
  const Product p = PRODUCT;
  Packed packed = (Packed)(spare + (uint64_t)xpu_group_id(0) * PANELS * PANEL * pieces_in(shape.depth, 64) * 64);
  const uint32_t share = pieces_in(shape.rows, shape.parts * TILE_ROWS) * TILE_ROWS;
  const uint64_t blocks = pieces_in(shape.columns, PANELS * PANEL), count = shape.batches * blocks * shape.parts;
  for (uint64_t i = xpu_group_id(0); i < count; i += xpu_num_groups(0)) {
    Spot corner = {i / shape.parts / blocks, i % shape.parts * share, i / shape.parts % blocks * PANELS * PANEL};
    if (corner.row < shape.rows) run_task(&p, packed, corner, least(corner.row + share, shape.rows));
  }
}
