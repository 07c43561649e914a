/* A weight in 4 bits, as every device holds it.
 *
 * A block is 32 codes along K, each `base + step * nibble`. Its word j has the nibbles 8 j + i in
 * the low half of byte i, and 8 j + 4 + i in the high half. Its grid is two bytes: the step, and
 * the signed base. A strip is 32 columns. It holds words[block][j][column], and after them
 * grids[block][column].
 */
enum {
  BLOCK = 32,
  STRIP_COLUMNS = 32,
  WORD_PITCH = 4 * STRIP_COLUMNS,
  BLOCK_PITCH = 4 * WORD_PITCH
};
enum { GRID_PITCH = 2 * STRIP_COLUMNS };
#define LOW_NIBBLES 0x0F0F0F0Fu
#define SIGN_BITS 0x80808080u

/* A column's word and grid of the first block. */
typedef struct { Bytes words, grids; } Nibbles;

XPU_FN Nibbles nibbles_at(Bytes weight, uint32_t column, uint32_t blocks) {
  Bytes strip = weight + (uint64_t)(column / STRIP_COLUMNS) * blocks * (BLOCK_PITCH + GRID_PITCH);
  Nibbles nibbles = {strip + column % STRIP_COLUMNS * 4,
                     strip + (uint64_t)blocks * BLOCK_PITCH + column % STRIP_COLUMNS * 2};
  return nibbles;
}

/* Makes four codes at once, from the low or the high nibbles. They are raised by 128, so that no
 * byte carries into the next. */
XPU_FN uint32_t raised_codes_of(uint32_t word, int is_high, uint32_t grid) {
  const uint32_t step = grid & 0xFFu;
  const uint32_t bases = (grid >> 8 & 0xFFu ^ 0x80u) * 0x01010101u;
  return (word >> 4 * is_high & LOW_NIBBLES) * step + bases;
}

XPU_FN uint32_t codes_of(uint32_t word, int is_high, uint32_t grid) {
  return raised_codes_of(word, is_high, grid) ^ SIGN_BITS;
}

/* Expands half a block of four neighbouring columns, from two words and the grid of each. */
XPU_FN void expand_raised_chunks(Words4* codes, const Words4* words, Words2 pairs) {
  const uint32_t first[4] = {words[0].x, words[0].y, words[0].z, words[0].w};
  const uint32_t second[4] = {words[1].x, words[1].y, words[1].z, words[1].w};
  const uint32_t grids[4] = {pairs.x, pairs.x >> 16, pairs.y, pairs.y >> 16};
  UNROLLED for (int i = 0; i < 4; i++) {
    codes[i].x = raised_codes_of(first[i], 0, grids[i]);
    codes[i].y = raised_codes_of(first[i], 1, grids[i]);
    codes[i].z = raised_codes_of(second[i], 0, grids[i]);
    codes[i].w = raised_codes_of(second[i], 1, grids[i]);
  }
}

XPU_FN void expand_chunks(Words4* codes, const Words4* words, Words2 pairs) {
  expand_raised_chunks(codes, words, pairs);
  UNROLLED for (int i = 0; i < 4; i++) {
    codes[i].x ^= SIGN_BITS;
    codes[i].y ^= SIGN_BITS;
    codes[i].z ^= SIGN_BITS;
    codes[i].w ^= SIGN_BITS;
  }
}
