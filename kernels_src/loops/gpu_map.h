/* result = apply(the inputs) for every element, on a GPU.
 *
 * A thread takes CHUNKS chunks, GROUP chunks apart, so that a warp's accesses are contiguous. It
 * loads them all before it computes any. The op may define apply_chunk to share work in a chunk.
 */
#ifndef HAS_APPLY_CHUNK
XPU_FN Chunk apply_chunk(const Chunk* inputs) {
  uint32_t values[WIDTH];
  UNROLLED for (int j = 0; j < WIDTH; j++) {
    uint32_t x[OPERANDS];
    EACH_INPUT(x[k] = value_in(k, &inputs[k], j))
    values[j] = apply(x);
  }
  return encode_chunk(0, values);
}
#endif

KERNEL(Layout layout) {
  if (DEPENDENT) wait_for_previous_grid();
  const Pointers pointers = POINTERS;
  uint32_t whole = layout.size / WIDTH * WIDTH;
  uint32_t first = (xpu_group_id(0) * CHUNKS * GROUP + xpu_local_id(0)) * WIDTH;

  Chunk inputs[CHUNKS][OPERANDS];
  Bytes result[CHUNKS];
  UNROLLED for (int i = 0; i < CHUNKS; i++) {
    uint32_t index = first + i * GROUP * WIDTH;
    Place place = locate(&layout, pointers, index);
    result[i] = place.address[0];
    if (index < whole) {
      EACH_INPUT(inputs[i][k] = load_chunk(k, &layout, pointers, place, 0))
    }
  }
  UNROLLED for (int i = 0; i < CHUNKS; i++) {
    if (first + i * GROUP * WIDTH < whole) {
      Chunk values = apply_chunk(inputs[i]);
      if (MODE0 == STEPPED) store_stepped(0, result[i], layout.axes[0].stride[0], &values);
      else store_aligned(0, result[i], &values);
    }
  }

  if (WIDTH > 1 && xpu_group_id(0) == 0 && whole + xpu_local_id(0) < layout.size) {
    Place place = locate(&layout, pointers, whole + xpu_local_id(0));
    uint32_t x[OPERANDS];
    EACH_INPUT(x[k] = value_at(k, &layout, place, 0))
    store(0, place.address[0], apply(x));
  }
}
