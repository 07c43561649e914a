/* Intel's AMX: eight tile registers of 16 rows by 64 bytes, and an instruction that multiplies two
 * of them into a third. A row of b's tile has four bytes each of 16 columns, just as a vector of
 * tile.h's strips has, so a kernel can leave few rows to VNNI and needs no second layout. */
enum { AMX_ROWS = 16, AMX_DEPTH = 64 };

/* The shapes belong to the thread, and other libraries change them, so each task sets them. */
XPU_FN void configure_tiles() {
  alignas(64) static const struct {
    uint8_t palette, start_row, reserved[14];
    uint16_t bytes_per_row[16];
    uint8_t rows[16];
  } config = {1, 0, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
  __builtin_ia32_tile_loadconfig(&config);
}

/* Linux saves 8 KB at each switch away from a thread that has not released its tiles. */
XPU_FN void release_tiles() { __builtin_ia32_tilerelease(); }

template <int tile> XPU_FN void zero_tile() { __builtin_ia32_tilezero(tile); }

/* `pitch` is the bytes from one row to the next. */
template <int tile> XPU_FN void load_tile(const void* from, uint64_t pitch) {
  __builtin_ia32_tileloadd64(tile, from, pitch);
}

template <int tile> XPU_FN void store_tile(void* to, uint64_t pitch) {
  __builtin_ia32_tilestored64(tile, to, pitch);
}

/* As for VNNI's `dots`, b has been flipped to the sign that a does not have. Sums wrap. */
template <int sums, int a, int b> XPU_FN void multiply_tiles(bool is_a_signed) {
  if (is_a_signed) __builtin_ia32_tdpbsud(sums, a, b);
  else __builtin_ia32_tdpbusd(sums, a, b);
}
