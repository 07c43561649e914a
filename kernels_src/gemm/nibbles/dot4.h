/* gemv.c on the int8 dot. Each lane has every row, and four lanes share each sum. */
enum { OWN_ROWS = TILE_M, SHARERS = 4 };
typedef struct { int32_t of[TILE_M][4]; } Totals;

XPU_FN uint32_t own_row(int r) { return r; }

XPU_FN void add_chunks(Totals* totals, const Bytes* rows, uint32_t k, const Words4* codes) {
  UNROLLED for (int r = 0; r < TILE_M; r++) {
    const Words4 row = load_chunk(rows[r] + k);
    UNROLLED for (int i = 0; i < 4; i++) totals->of[r][i] = dot16(row, codes[i], totals->of[r][i]);
  }
}

XPU_FN void share(Shares lines, const Totals* totals, int top) {
  UNROLLED for (int r = 0; r < 4 && r < TILE_M; r++) {
    UNROLLED for (int i = 0; i < 4; i++) lines[4 * r + own_block()][4 * quad() + i] = totals->of[top + r][i];
  }
}
