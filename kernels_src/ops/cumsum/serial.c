/* A work-item walks along its rows from start to end, CHUNKS packs at a time.
 *
 * On a GPU a pack is one element, and neighbouring threads take neighbouring rows. On a CPU it is a
 * vector of 16: of one row if ALONG, else of 16 rows. The tree's upper levels work like a binary
 * counter: each set bit of the position stands for a finished run, whose total waits in `pending`.
 */
#include "ops/cumsum/sums.h"

#if CPU
#define PACK 16
typedef Sum Pack __attribute__((ext_vector_type(PACK)));
#else
#define PACK 1
typedef Sum Pack;
#endif
typedef union { Pack whole; Sum part[PACK]; } Parts;

#define SPAN (ALONG ? PACK : 1) /* of a pack, along the row */

/* From one part of a pack to the next. */
XPU_FN int64_t spacing(int k, const Layout* layout) {
  if (mode_of(k) == ADJACENT) return size_of(k);
  return ALONG ? layout->step[k] : layout->axes[0].stride[k];
}

XPU_FN int64_t offset_of(int k, const Layout* layout, uint32_t position, int part) {
  return position * layout->step[k] + part * spacing(k, layout);
}

#define FOR_PARTS(j, count, statement)                                      \
  if (count == PACK) { UNROLLED for (int j = 0; j < PACK; j++) statement; } \
  else { ROLLED for (int j = 0; j < (int)count; j++) statement; }

XPU_FN Pack load_pack(const Layout* layout, Place place, uint32_t position, uint32_t count) {
  Parts x = {(Pack)0};
  FOR_PARTS(j, count, x.part[j] = masked(load_term(place.address[1] + offset_of(1, layout, position, j)),
                                         layout, place, offset_of(2, layout, position, j)))
  return x.whole;
}

XPU_FN void store_pack(int k, const Layout* layout, Place place, uint32_t position, uint32_t count,
                       Pack sums) {
  Parts y = {sums};
  FOR_PARTS(j, count, *(XPU_GLOBAL Sum*)(place.address[k] + offset_of(k, layout, position, j)) =
                          settled(y.part[j]))
}

#if ALONG
XPU_FN Pack last_of(Pack v) { return v.sf; }
XPU_FN Pack scanned(Pack v) {
  enum { Z = PACK };
  const Pack z = NOTHING;
  v += __builtin_shufflevector(v, z, Z, 0, Z, 2, Z, 4, Z, 6, Z, 8, Z, 10, Z, 12, Z, 14);
  v += __builtin_shufflevector(v, z, Z, Z, 1, 1, Z, Z, 5, 5, Z, Z, 9, 9, Z, Z, 13, 13);
  v += __builtin_shufflevector(v, z, Z, Z, Z, Z, 3, 3, 3, 3, Z, Z, Z, Z, 11, 11, 11, 11);
  return v + __builtin_shufflevector(v, z, Z, Z, Z, Z, Z, Z, Z, Z, 7, 7, 7, 7, 7, 7, 7, 7);
}
#else
XPU_FN Pack last_of(Pack v) { return v; }
XPU_FN Pack scanned(Pack v) { return v; }
#endif

XPU_FN Pack load_carry(const Layout* layout, Place place, uint32_t rows) {
  Parts carry = {(Pack)NOTHING};
  if (PASS == CARRIED)
    for (uint32_t j = 0; j < (ALONG ? PACK : rows); j++)
      carry.part[j] = *(XPU_GLOBAL Sum*)(place.address[3] + j * spacing(3, layout));
  return carry.whole;
}

XPU_FN void scan_rows(const Layout* layout, Place place, uint32_t rows) {
  enum { LEVELS = 13 };
  Pack pending[LEVELS], v[CHUNKS], carry = load_carry(layout, place, rows);
  for (uint32_t turn = 0, first = 0; first < layout->length; turn++, first += CHUNKS * SPAN) {
    uint32_t counts[CHUNKS];
    UNROLLED for (int i = 0; i < CHUNKS; i++) {
      uint32_t left = layout->length - min_u32(first + i * SPAN, layout->length);
      counts[i] = ALONG ? min_u32(left, PACK) : left ? rows : 0;
      v[i] = scanned(load_pack(layout, place, first + i * SPAN, counts[i]));
    }
    UNROLLED for (int d = 1; d < CHUNKS; d *= 2) {
      UNROLLED for (int i = 0; i < CHUNKS; i++)
        if (i & d) ADD(v[i], last_of(v[(i & -d) - 1]));
    }
    UNROLLED for (int level = 0; CHUNKS * SPAN << level < BLOCK; level++) {
      if (turn >> level & 1) {
        UNROLLED for (int i = 0; i < CHUNKS; i++) ADD(v[i], pending[level]);
      } else if ((turn + 1) % (1 << level) == 0) {
        pending[level] = last_of(v[CHUNKS - 1]);
      }
    }
    UNROLLED for (int i = 0; i < CHUNKS * (PASS != TOTALS); i++) {
      if (PASS == CARRIED) ADD(v[i], carry);
      store_pack(0, layout, place, first + i * SPAN, counts[i], v[i]);
    }
  }
  if (PASS == TOTALS) store_pack(3, layout, place, 0, rows, last_of(v[CHUNKS - 1]));
}

KERNEL(Layout layout) {
  const Pointers pointers = POINTERS;
#if CPU
  for (uint32_t row = batch_begin(&layout), end = batch_end(&layout); row < end;) {
    Place place = locate(&layout, pointers, row);
    uint32_t rows = ALONG ? 1 : min_u32(min_u32(end - row, layout.axes[0].extent - place.column), PACK);
    scan_rows(&layout, place, rows);
    row += rows;
  }
#else
  uint32_t row = (uint32_t)xpu_global_id(0);
  if (row < layout.size) scan_rows(&layout, locate(&layout, pointers, row), 1);
#endif
}
