/* The two products, each wave for itself. Sums start from WHOLE_BITS, so that they end as floats. */
template <class Sums> XPU_FN void start_whole(Sums* sums) {
#if TILE == MMA
  UNROLLED for (int i = 0; i < 8; i++) sums->halves[i / 4][i % 4] = WHOLE_BITS;
#else
  *sums = WHOLE_BITS;
#endif
}

XPU_FN void multiply_keys(Dots* dots, Lines lines, Lines keys) {
  scores::Block sums[4];
  EACH_QUARTER start_whole(&sums[j]);
  UNROLLED for (int slice = 0; slice < SLICES; slice++) {
    const auto rows = queries::load_rows(lines, slice);
    EACH_QUARTER scores::multiply_add(&sums[j], rows, scores::load_columns(keys + 16 * j, slice));
  }
  EACH_ROW EACH_QUARTER EACH_HELD dots->at[i][j][e] = scores::held(&sums[j], i, e);
}
XPU_FN float scaled(uint32_t dot, float scale) { return xpu_impl_fma(xpu_impl_float(dot), scale, -WHOLE * scale); }

/* Calls add(piece, i, e, product) for each. */
template <class Add> XPU_FN void multiply_values(const Deep* weights, Lines lines, Add add) {
  EACH_PIECE {
    values::Block sums;
    start_whole(&sums);
    UNROLLED for (int s = 0; s < KEY_SLICES; s++) {
      const values::Fragment columns = values::load_columns(lines + piece * PIECE_PITCH, s);
#if SIGNED_ONLY /* No weight is over 251, so each of its halves is a signed byte. */
      const values::Fragment half = weights->slices[s] >> 1 & 0x7F7F7F7F;
      values::multiply_add(&sums, half, columns);
      values::multiply_add(&sums, half + (weights->slices[s] & 0x01010101), columns);
#else
      values::multiply_add(&sums, weights->slices[s], columns);
#endif
    }
    EACH_ROW EACH_HELD add(piece, i, e, xpu_impl_float(values::held(&sums, i, e)) - WHOLE);
  }
}
