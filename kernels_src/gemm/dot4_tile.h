/* A tile's arithmetic on the int8 dot. The threads are 16 by 16, and take every 16th row and column. */
#define PITCH 5 /* chunks from line to line: a fifth one spreads the lines over the banks */

typedef struct { int32_t at[TILE_M / 16][TILE_N / 16]; } Sums;

#if defined(XPU_IMPL_HIP) && XPU_DOT4 == XPU_DOT4_SCALAR
/* Word by word: with no dot instruction each byte takes a register, and whole chunks would spill. */
XPU_FN void accumulate(Sums* sums, Chunks rows, Chunks columns) {
  const uint32_t* row = &rows[xpu_local_id(0) / 16 * PITCH].x;
  const uint32_t* column = &columns[xpu_local_id(0) % 16 * PITCH].x;
  ROLLED for (int word = 0; word < 4 * CHUNKS; word++) {
    UNROLLED for (int i = 0; i < TILE_M / 16; i++) {
      UNROLLED for (int j = 0; j < TILE_N / 16; j++)
        sums->at[i][j] = dot4(row[64 * i * PITCH + word], column[64 * j * PITCH + word], sums->at[i][j]);
    }
  }
}
#else
XPU_FN void accumulate(Sums* sums, Chunks rows, Chunks columns) {
  rows += xpu_local_id(0) / 16 * PITCH, columns += xpu_local_id(0) % 16 * PITCH;
  ROLLED for (int chunk = 0; chunk < CHUNKS; chunk++) {
    Words4 held[TILE_N / 16];
    UNROLLED for (int j = 0; j < TILE_N / 16; j++) held[j] = columns[16 * j * PITCH + chunk];
    UNROLLED for (int i = 0; i < TILE_M / 16; i++) {
      Words4 row = rows[16 * i * PITCH + chunk];
      UNROLLED for (int j = 0; j < TILE_N / 16; j++)
        sums->at[i][j] = dot16(row, held[j], sums->at[i][j]);
    }
  }
}
#endif

XPU_FN void spill(const Sums* sums, int which, XPU_SHARED_PTR uint32_t* slab) {
  slab += xpu_local_id(0) / 16 * SLAB_PITCH + xpu_local_id(0) % 16;
  UNROLLED for (int i = 0; i < 2; i++) {
    UNROLLED for (int j = 0; j < TILE_N / 16; j++)
      slab[16 * (i * SLAB_PITCH + j)] = sums->at[2 * which + i][j];
  }
}
