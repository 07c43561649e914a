/* result = apply(operand 1, operand 2, operand 3) for every element, on a CPU. */
WALK_KERNEL {
  Operands operands = OPERANDS;
  int64_t stride = stride_of(0, layout.axes[0].stride[0]);
  for (uint32_t index = batch_begin(&layout), end = batch_end(&layout); index < end;) {
    Place place = locate(&layout, operands, index);
    int64_t run = least(end - index, layout.axes[0].extent - place.column);
    VECTORISED for (int64_t j = 0; j < run; j++) {
      uint32_t value = apply(value_across(1, &layout, place, j), value_across(2, &layout, place, j),
                             value_across(3, &layout, place, j));
      store(0, place.address[0] + j * stride, value);
    }
    index += run;
  }
}
