/* The stages of few_rows/gemm.c for a weight in 4 bits. A lane has one block of four columns. */
#include "gemm/nibbles/layout.h"

enum { STRIP = STRIP_COLUMNS, STAGE_BLOCKS = STAGE_K / BLOCK };

/* Two of TMA's boxes. A block has four lines of words, and half a line of grids. */
struct Stage {
  Words4 words[4 * STAGE_BLOCKS][8];
  Words2 grids[STAGE_BLOCKS / 2][16];
};

struct Codes {
  Words4 parts[2][2]; /* Each part is two words of each column. */
  Words2 grids;
};

XPU_FN void fill(Stage& stage, uint32_t full, const Gemm* gemm, Maps maps, uint32_t column,
                 uint32_t k) {
  const uint32_t first = k / BLOCK, grids_start = 4 * gemm->params->k / BLOCK;
  const uint3 words_at = {0, 4 * first, column / STRIP};
  const uint3 grids_at = {0, grids_start + first / 2, column / STRIP};
  mbarrier_arrive_expect_tx(full, sizeof stage);
  tma_load<1, /* evicts_first */ true>(shared_address(stage.words), full, *maps[0], words_at);
  tma_load<1, /* evicts_first */ true>(shared_address(stage.grids), full, *maps[1], grids_at);
}

/* Two lanes of four take a block's second half first. In TMA's swizzle, 8 neighbouring lanes then
 * read 8 banks. */
XPU_FN uint32_t own_block(void) { return 4 * own_warp() + own_lane() % 4; }
XPU_FN uint32_t own_half(int part) { return part ^ own_lane() % 4 / 2; }
XPU_FN uint32_t own_k(int part) { return own_block() * BLOCK + 16 * own_half(part); }
XPU_FN uint32_t own_column(int j) { return own_lane() / 4 * 4 + j; }

XPU_FN Codes fetch(const Stage& stage) {
  Codes codes;
  UNROLLED for (int part = 0; part < 2; part++) {
    UNROLLED for (int j = 0; j < 2; j++) {
      const uint32_t line = 4 * own_block() + 2 * own_half(part) + j;
      codes.parts[part][j] = stage.words[line][own_lane() / 4 ^ line % 8];
    }
  }
  const uint32_t line = own_block() / 2;
  codes.grids = stage.grids[line][(own_block() % 2 * 8 + own_lane() / 4) ^ line % 8 * 2];
  return codes;
}

#if TILE_M == 1

/* One row needs no codes. A block's sum is `step * sum(nibble * x) + base * sum(x)`, which dp4a
 * finds in about half the instructions. The high nibbles stay in place, and so count 16 times. */
struct Sums { uint32_t columns[4]; };

XPU_FN int32_t add_dot(uint32_t row, uint32_t nibbles, int32_t sum) {
  return A_SIGNED ? xpu_dot_acc_su(row, nibbles, sum) : xpu_dot_acc_uu(row, nibbles, sum);
}

XPU_FN void add_products(Sums& sums, const Codes& codes, const Rows& rows) {
  int32_t lows[4] = {}, highs[4] = {}, row_sum = 0;
  UNROLLED for (int word = 0; word < 4; word++) {
    const Words4 row = rows.parts[0][word / 2], words = codes.parts[word / 2][word % 2];
    const uint32_t first = word % 2 ? row.z : row.x, second = word % 2 ? row.w : row.y;
    const uint32_t columns[4] = {words.x, words.y, words.z, words.w};
    UNROLLED for (int j = 0; j < 4; j++) {
      lows[j] = add_dot(first, columns[j] & LOW_NIBBLES, lows[j]);
      highs[j] = add_dot(second, columns[j] & ~LOW_NIBBLES, highs[j]);
    }
    row_sum = add_dot(first, 0x01010101u, add_dot(second, 0x01010101u, row_sum));
  }
  UNROLLED for (int j = 0; j < 4; j++) {
    const uint32_t grid = (j < 2 ? codes.grids.x : codes.grids.y) >> j % 2 * 16;
    const int32_t step = (uint8_t)grid, base = (int8_t)(grid >> 8);
    sums.columns[j] += step * (lows[j] + (highs[j] >> 4)) + base * row_sum;
  }
}

template <class Visit> XPU_FN void visit_sums(const Sums& sums, Visit visit) {
  UNROLLED for (int j = 0; j < 4; j++) visit(0, own_column(j), sums.columns[j]);
}

#else

/* The codes stay raised by 128, which saves two of the seven instructions for each word. A product
 * of the rows by -128 takes that off again. */
struct Sums {
  int32_t pairs[OCTETS][2][4]; /* of columns */
  int32_t offsets[OCTETS][4];
};

XPU_FN void add_products(Sums& sums, const Codes& codes, const Rows& rows) {
  const Words4 offset = {SIGN_BITS, SIGN_BITS, SIGN_BITS, SIGN_BITS};
  UNROLLED for (int part = 0; part < 2; part++) {
    Words4 raised[4];
    expand_raised_chunks(raised, codes.parts[part], codes.grids);
    UNROLLED for (int octet = 0; octet < OCTETS; octet++) {
      const Words4 row = rows.parts[octet][part];
      add_column_products<false>(sums.pairs[octet][0], raised[0], raised[1], row);
      add_column_products<false>(sums.pairs[octet][1], raised[2], raised[3], row);
      add_column_products<true>(sums.offsets[octet], offset, offset, row);
    }
  }
}

template <class Visit> XPU_FN void visit_sums(const Sums& sums, Visit visit) {
  UNROLLED for (int i = 0; i < 2 * OCTETS; i++) {
    const int octet = i / 2, row = i % 2;
    UNROLLED for (int j = 0; j < 4; j++) {
      const uint32_t raised_sum = sums.pairs[octet][j / 2][j % 2 * 2 + row];
      visit(8 * octet + own_lane() % 4 * 2 + row, own_column(j),
            raised_sum + sums.offsets[octet][row]);
    }
  }
}

#endif
