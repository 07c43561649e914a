/* Folds operands 1 and 2 down columns, on a CPU: a strip of columns at a time, whose totals stay in
 * the first-level cache. */
#define STRIP 2048

KERNEL(Layout layout) {
  const Pointers pointers = POINTERS;
  int spans_rows = MODE1 == DENSE && (MODE2 == DENSE || MODE2 == CONSTANT);
  uint32_t firsts[STRIP], seconds[STRIP];
  for (uint32_t index = batch_begin(&layout), end = batch_end(&layout); index < end;) {
    Place top = locate(&layout, pointers, index);
    int64_t width = min_u32(end - index, STRIP);
    if (!spans_rows) width = min_u32(width, layout.axes[0].extent - top.column);

    for (int64_t j = 0; j < width; j++) firsts[j] = seconds[j] = 0;
    for (uint32_t row = 0; row < layout.length; row++) {
      VECTORISED for (int64_t j = 0; j < width; j++) {
        Total total = {firsts[j], seconds[j]};
        total = fold(total, value_across(1, &layout, top, j), value_across(2, &layout, top, j));
        firsts[j] = total.first;
        if (TOTALS == 2) seconds[j] = total.second;
      }
      top.address[1] += layout.step[1];
      top.address[2] += layout.step[2];
    }
    for (int64_t j = 0; j < width; j++) {
      Total total = {firsts[j], seconds[j]};
      finish(&layout, locate(&layout, pointers, index++), total);
    }
  }
}
