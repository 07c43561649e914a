/* Folds operands 1 and 2 along rows that lie side by side in memory, on a CPU. */
KERNEL(Layout layout) {
  const Pointers pointers = POINTERS;
  for (uint32_t row = batch_begin(&layout), end = batch_end(&layout); row < end; row++) {
    Place place = locate(&layout, pointers, row);
    Total total = {0, 0};
    VECTORISED_SUM for (int64_t j = 0; j < layout.length; j++)
      total = fold(total, value_along(1, &layout, place, j), value_along(2, &layout, place, j));
    finish(&layout, place, total);
  }
}
