/* Folds operands 1 and 2 along rows that lie side by side in memory, a team to a row, on a GPU.
 *
 * A row of any length and alignment is a few single elements, then aligned chunks of operand 1, then
 * a few single elements. Operand 2 is read by element wherever its own alignment differs.
 */
#include "loops/teams.h"

XPU_FN Total fold_singly(Total total, const Layout* layout, Place place, uint32_t begin, uint32_t end) {
  _Pragma("unroll 4") for (uint32_t j = begin + team_member(); j < end; j += TEAM)
    total = fold(total, value_at(1, layout, place, j * layout->step[1]),
                 value_at(2, layout, place, j * layout->step[2]));
  return total;
}

XPU_FN Total fold_chunks(Total total, Place place, uint32_t begin, uint32_t end, int both_aligned) {
  for (uint32_t first = begin + team_member() * WIDTH; first < end; first += CHUNKS * TEAM * WIDTH) {
    Chunk a[CHUNKS], b[CHUNKS];
    UNROLLED for (int i = 0; i < CHUNKS; i++) {
      uint32_t j = first + i * TEAM * WIDTH;
      a[i] = b[i] = zero_chunk(); /* Zeros change no total. */
      if (j < end) {
        a[i] = load_aligned(1, place.address[1] + j * size_of(1));
        if (MODE2 != CONSTANT) {
          Bytes p = place.address[2] + j * size_of(2);
          if (both_aligned) b[i] = load_aligned(2, p);
          else b[i] = load_stepped(2, p, size_of(2));
        }
      }
    }
    UNROLLED for (int i = 0; i < CHUNKS; i++) total = fold_chunk(total, &a[i], &b[i]);
  }
  return total;
}

KERNEL(Layout layout) {
  TEAM_SCRATCH(firsts);
  TEAM_SCRATCH(seconds);
  const Pointers pointers = POINTERS;
  int live = team_row() < layout.size;
  Place place = locate(&layout, pointers, live ? team_row() : 0);
  uint32_t length = live ? layout.length : 0;

  Total total = {0, 0};
  uint32_t head = 0, tail = 0;
#if WIDTH > 1
  uint32_t alignment = min_u32(chunk_bytes(1), 16);
  head = min_u32((alignment - misalignment(1, place.address[1])) % alignment / size_of(1), length);
  tail = head + (length - head) / WIDTH * WIDTH;
  if (MODE2 == CONSTANT || misalignment(2, place.address[2] + head * size_of(2)) == 0)
    total = fold_chunks(total, place, head, tail, 1);
  else
    total = fold_chunks(total, place, head, tail, 0);
#endif
  total = fold_singly(total, &layout, place, 0, head);
  total = fold_singly(total, &layout, place, tail, length);

  total.first = team_merge(MERGE, firsts, total.first);
  if (TOTALS == 2) total.second = team_merge(MERGE, seconds, total.second);
  if (live && team_member() == 0) finish(&layout, place, total);
}
