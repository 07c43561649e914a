/* The stages of few_rows/gemm.c for a weight in 8 bits. A lane has two columns of a strip of 16. */
enum { STRIP = 16 };

/* Two of TMA's boxes, in each of which a column has four lines of 128 codes. */
struct Stage { Words4 boxes[2][STRIP * 4][8]; };
struct Codes { Words4 parts[2][2]; }; /* by part and column */
struct Sums { int32_t octets[OCTETS][4]; };

XPU_FN void fill(Stage& stage, uint32_t full, const Gemm* gemm, Maps maps, uint32_t column,
                 uint32_t k) {
  mbarrier_arrive_expect_tx(full, sizeof stage);
  UNROLLED for (uint32_t box = 0; box < 2; box++) {
    const uint32_t to = shared_address(stage.boxes[box]);
    tma_load<1, /* evicts_first */ true>(to, full, *maps[0], {0, k / 128 + 4 * box, column});
  }
}

/* A warp has one line of each column. In TMA's swizzle, 8 neighbouring lanes then read 8 banks. */
XPU_FN uint32_t own_chunk(int part) { return 4 * part + own_lane() % 4; }
XPU_FN uint32_t own_k(int part) { return own_warp() * 128 + 16 * own_chunk(part); }
XPU_FN uint32_t own_column(int j) { return own_lane() / 4 + 8 * j; }

XPU_FN Codes fetch(const Stage& stage) {
  Codes codes;
  UNROLLED for (int part = 0; part < 2; part++) {
    UNROLLED for (int j = 0; j < 2; j++) {
      const uint32_t line = 4 * own_column(j) + own_warp() % 4;
      codes.parts[part][j] = stage.boxes[own_warp() / 4][line][own_chunk(part) ^ line % 8];
    }
  }
  return codes;
}

XPU_FN void add_products(Sums& sums, const Codes& codes, const Rows& rows) {
  UNROLLED for (int part = 0; part < 2; part++) {
    const auto& [first, second] = codes.parts[part];
    UNROLLED for (int octet = 0; octet < OCTETS; octet++)
      add_column_products<B_SIGNED>(sums.octets[octet], first, second, rows.parts[octet][part]);
  }
}

template <class Visit> XPU_FN void visit_sums(const Sums& sums, Visit visit) {
  UNROLLED for (int octet = 0; octet < OCTETS; octet++) {
    UNROLLED for (int i = 0; i < 4; i++)
      visit(8 * octet + own_lane() % 4 * 2 + i % 2, own_column(i / 2), sums.octets[octet][i]);
  }
}
