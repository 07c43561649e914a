/* The CPU's epilogue, which turns a row's sums for a panel of 64 columns into results. */
#define PANEL 64

typedef union {
  uint32_t at[PANEL];
  Vector vectors[PANEL / LANES];
} Sums;

typedef struct {
  uint32_t column; /* where it starts in the result */
  uint32_t width;  /* how many of its columns b has */
  uint32_t first[PANEL];
  uint32_t second[PANEL];
  uint32_t firsts; /* the AND of `first`, for run_key */
} Panel;

XPU_FN void load_terms(uint32_t* terms, const Gemm* gemm, int operand, int type, Coord source,
                       uint32_t width) {
  if (type < 0 || width < PANEL || gemm->params->strides[operand].n != element_size(type)) {
    for (int j = 0; type != UNUSED && j < PANEL; j++)
      terms[j] = load_term(gemm, operand, type, source.batch, source.column + j);
    return;
  }
  Bytes from = column_address(gemm, operand, source.batch, source.column);
  VECTORISED for (int j = 0; j < PANEL; j++)
    terms[j] = decoded(type, read_element(type, from + j * element_size(type)));
}

XPU_FN void open_panel(Panel* panel, const Gemm* gemm, Coord origin) {
  panel->column = origin.column;
  origin.column = source_column(gemm, origin);
  panel->width = min_u32(PANEL, gemm->params->n - origin.column);
  load_terms(panel->first, gemm, B_FIRST, B_FIRST_TYPE, origin, panel->width);
  load_terms(panel->second, gemm, B_SECOND, B_SECOND_TYPE, origin, panel->width);
}

/* The squares are read only with COLUMN_NORMS. */
XPU_FN void finish_terms(Panel* panel, const Sums* squares) {
  uint32_t firsts = MASKED;
  VECTORISED for (int j = 0; j < PANEL; j++) {
    const Terms loaded_terms = {B_FIRST_TYPE == UNUSED ? 0 : panel->first[j],
                                FILTERED ? panel->second[j] : 0};
    const Terms terms = final_terms(loaded_terms, COLUMN_NORMS ? squares->at[j] : 0);
    panel->first[j] = terms.first;
    panel->second[j] = terms.second;
    firsts &= terms.first;
  }
  if (FILTERED) panel->firsts = firsts;
}

/* The memory of a row's results arrives while they are summed. Other cores may have read it last,
 * and with `owns` their copies are dropped by then too. Otherwise AMX would wait for each store. */
template <bool owns = false>
XPU_FN void prefetch_row(const Gemm* gemm, const Panel* panel, uint32_t batch, uint32_t row) {
  Bytes to = address(gemm, OUT, batch, row, panel->column / RUN);
  UNROLLED for (int i = 0; RUN == 1 && i < PANEL * element_size(OUT_TYPE); i += 64) {
    if (owns) __builtin_prefetch(to + i, 1);
    else prefetch_l2(to + i);
  }
  UNROLLED for (int i = 0; HAS_OTHER && i < PANEL * element_size(OTHER_TYPE); i += 64)
    prefetch_l2(address(gemm, OTHER, batch, row, panel->column) + i);
}

XPU_FN void apply_fused_to_row(const Gemm* gemm, const Panel* panel, uint32_t batch, uint32_t row,
                               Sums* sums) {
  uint32_t others[PANEL] = {};
  if (HAS_OTHER && panel->width == PANEL &&
      gemm->params->strides[VIEWS - 1].n == element_size(OTHER_TYPE)) {
    Bytes from = address(gemm, OTHER, batch, row, panel->column);
    VECTORISED for (int j = 0; j < PANEL; j++)
      others[j] =
          decoded(OTHER_TYPE, read_element(OTHER_TYPE, from + j * element_size(OTHER_TYPE)));
  } else {
    for (uint32_t j = 0; HAS_OTHER && j < panel->width; j++)
      others[j] = load_other(gemm, batch, row, panel->column + j);
  }
  INTERLEAVED for (int j = 0; j < PANEL; j++)
    sums->at[j] = apply_fused(rounded(sums->at[j]), others[j]);
}

XPU_FN void finish_row(const Gemm* gemm, const Panel* panel, uint32_t batch, uint32_t row,
                       Sums* sums) {
  const Terms row_side = row_terms(gemm, batch, row);
  VECTORISED for (int j = 0; j < PANEL; j++) {
    Terms column_side = {B_FIRST_TYPE == UNUSED && !FILTERED ? 0 : panel->first[j],
                         B_SECOND_TYPE == UNUSED && !COLUMN_NORMS ? 0 : panel->second[j]};
    sums->at[j] = score(gemm, sums->at[j], row_side, column_side);
  }
  if (HAS_FUSED) apply_fused_to_row(gemm, panel, batch, row, sums);
  for (uint32_t j = panel->width; (RUN > 1 || GATHERED) && j < PANEL; j++)
    sums->at[j] = WORST_SCORE;

  const uint32_t count = GATHERED ? PANEL : panel->width;
  Bytes to = address(gemm, OUT, batch, row, panel->column / RUN);
  if (RUN > 1) {
    uint32_t best = 0;
    VECTORISED for (int j = 0; j < PANEL; j++) best = max_u32(best, sort_key(sums->at[j]));
    write_element(WORD, to, FILTERED ? max_u32(best, run_key(WORST_SCORE, panel->firsts)) : best);
  } else if (count == PANEL && gemm->params->strides[OUT].n == element_size(OUT_TYPE)) {
    VECTORISED for (int j = 0; j < PANEL; j++)
      write_element(OUT_TYPE, to + j * element_size(OUT_TYPE), encoded(OUT_TYPE, sums->at[j]));
  } else {
    for (uint32_t j = 0; j < count; j++)
      write_element(OUT_TYPE, to + j * gemm->params->strides[OUT].n,
                    encoded(OUT_TYPE, sums->at[j]));
  }
}
