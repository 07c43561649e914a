/* result = apply(operand 1, operand 2, operand 3) for every element, on a GPU.
 *
 * A thread takes CHUNKS chunks, GROUP chunks apart, so that a warp's accesses are contiguous. It
 * loads them all before it computes any. The op may define apply_chunk to share work in a chunk.
 */
#ifndef HAS_APPLY_CHUNK
XPU_FN Chunk apply_chunk(const Chunk* a, const Chunk* b, const Chunk* c) {
  Chunk result = zero_chunk();
  UNROLLED for (int j = 0; j < WIDTH; j++) {
    uint32_t value = apply(gathered(1, a, j), gathered(2, b, j), gathered(3, c, j));
    insert_bits(0, &result, j, encode(0, value));
  }
  return result;
}
#endif

WALK_KERNEL {
  Operands operands = OPERANDS;
  uint32_t whole = layout.count / WIDTH * WIDTH;
  uint32_t first = (xpu_group_id(0) * CHUNKS * GROUP + xpu_local_id(0)) * WIDTH;

  Chunk a[CHUNKS], b[CHUNKS], c[CHUNKS];
  Bytes result[CHUNKS];
  UNROLLED for (int i = 0; i < CHUNKS; i++) {
    uint32_t index = first + i * GROUP * WIDTH;
    Place place = locate(&layout, operands, index);
    result[i] = place.address[0];
    if (index < whole) {
      a[i] = gather(1, &layout, operands, place, 0);
      b[i] = gather(2, &layout, operands, place, 0);
      c[i] = gather(3, &layout, operands, place, 0);
    }
  }
  UNROLLED for (int i = 0; i < CHUNKS; i++) {
    if (first + i * GROUP * WIDTH < whole) {
      Chunk values = apply_chunk(&a[i], &b[i], &c[i]);
      if (MODE0 == STEPPED) store_stepped(0, result[i], layout.axes[0].stride[0], &values);
      else store_aligned(0, result[i], &values);
    }
  }

  if (WIDTH > 1 && xpu_group_id(0) == 0 && whole + xpu_local_id(0) < layout.count) {
    Place place = locate(&layout, operands, whole + xpu_local_id(0));
    uint32_t value = apply(value_at(1, &layout, place, 0), value_at(2, &layout, place, 0),
                           value_at(3, &layout, place, 0));
    store(0, place.address[0], value);
  }
}
