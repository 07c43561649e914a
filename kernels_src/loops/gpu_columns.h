/* Folds operands 1 and 2 down columns, on a GPU. A thread owns WIDTH neighbouring columns, and
 * loads CHUNKS rows of them at a time. The count of columns is a multiple of WIDTH. */
KERNEL(Layout layout) {
  const Pointers pointers = POINTERS;
  uint32_t index = (xpu_group_id(0) * GROUP + xpu_local_id(0)) * WIDTH;
  if (index >= layout.size) return;
  Place place = locate(&layout, pointers, index);

  Total totals[WIDTH];
  UNROLLED for (int j = 0; j < WIDTH; j++) totals[j].first = totals[j].second = 0;
  for (uint32_t row = 0; row < layout.length; row += CHUNKS) {
    Chunk a[CHUNKS], b[CHUNKS];
    UNROLLED for (int i = 0; i < CHUNKS; i++) {
      a[i] = b[i] = zero_chunk(); /* Zeros change no total. */
      if (row + i < layout.length) {
        a[i] = load_chunk(1, &layout, pointers, place, (row + i) * layout.step[1]);
        b[i] = load_chunk(2, &layout, pointers, place, (row + i) * layout.step[2]);
      }
    }
    UNROLLED for (int i = 0; i < CHUNKS; i++) {
      UNROLLED for (int j = 0; j < WIDTH; j++)
        totals[j] = fold(totals[j], value_in(1, &a[i], j), value_in(2, &b[i], j));
    }
  }
  UNROLLED for (int j = 0; j < WIDTH; j++)
    finish(&layout, locate(&layout, pointers, index + j), totals[j]);
}
