/* How the CPU kernels end: a row's sums for a panel of 64 columns become results. */
#define PANEL 64

typedef union { uint32_t at[PANEL]; Vector vectors[PANEL / LANES]; } Sums;

typedef struct {
  uint32_t column, inside; /* its place in the result, and how many of its columns b has */
  uint32_t first[PANEL], second[PANEL];
  uint32_t firsts; /* for run_key */
} Panel;

XPU_FN void load_terms(uint32_t* terms, const Gemm* p, int k, int type, Spot source, uint32_t inside) {
  if (type < 0 || inside < PANEL || p->params->of[k].n != element_size(type)) {
    for (int j = 0; type != UNUSED && j < PANEL; j++) terms[j] = term(p, k, type, source.batch, source.column + j);
    return;
  }
  Bytes from = column_address(p, k, source.batch, source.column);
  VECTORISED for (int j = 0; j < PANEL; j++)
    terms[j] = decoded(type, read_element(type, from + j * element_size(type)));
}

XPU_FN void open_panel(Panel* panel, const Gemm* p, Spot corner) {
  panel->column = corner.column;
  corner.column = source_column(p, corner);
  panel->inside = min_u32(PANEL, p->params->n - corner.column);
  load_terms(panel->first, p, B_FIRST, TYPE5, corner, panel->inside);
  load_terms(panel->second, p, B_SECOND, TYPE6, corner, panel->inside);
}

/* The squares are read only with MEASURES. */
XPU_FN void finish_terms(Panel* panel, const Sums* squares) {
  uint32_t firsts = LEFT_OUT;
  VECTORISED for (int j = 0; j < PANEL; j++) {
    const Terms given = {TYPE5 == UNUSED ? 0 : panel->first[j], FILTERED ? panel->second[j] : 0};
    const Terms terms = finished(given, MEASURES ? squares->at[j] : 0);
    panel->first[j] = terms.first, panel->second[j] = terms.second, firsts &= terms.first;
  }
  if (FILTERED) panel->firsts = firsts;
}

/* The memory of a row's results arrives while they are summed. */
XPU_FN void prefetch_row(const Gemm* p, const Panel* panel, uint32_t batch, uint32_t row) {
  Bytes to = address(p, OUT, batch, row, panel->column / RUN);
  UNROLLED for (int i = 0; RUN == 1 && i < PANEL * element_size(TYPE0); i += 64) prefetch_l2(to + i);
  UNROLLED for (int i = 0; COMBINES && i < PANEL * element_size(TYPE7); i += 64) prefetch_l2(address(p, OTHER, batch, row, panel->column) + i);
}

XPU_FN void apply_tail(const Gemm* p, const Panel* panel, uint32_t batch, uint32_t row, Sums* sums) {
  uint32_t others[PANEL] = {};
  if (COMBINES && panel->inside == PANEL && p->params->of[VIEWS - 1].n == element_size(TYPE7)) {
    Bytes from = address(p, OTHER, batch, row, panel->column);
    VECTORISED for (int j = 0; j < PANEL; j++) others[j] = decoded(TYPE7, read_element(TYPE7, from + j * element_size(TYPE7)));
  } else {
    for (uint32_t j = 0; COMBINES && j < panel->inside; j++) others[j] = other_at(p, batch, row, panel->column + j);
  }
  INTERLEAVED for (int j = 0; j < PANEL; j++) sums->at[j] = through_tail(rounded(sums->at[j]), others[j]);
}

XPU_FN void finish_row(const Gemm* p, const Panel* panel, uint32_t batch, uint32_t row, Sums* sums) {
  const Terms of_row = row_terms(p, batch, row);
  VECTORISED for (int j = 0; j < PANEL; j++) {
    Terms of_column = {TYPE5 == UNUSED && !FILTERED ? 0 : panel->first[j], TYPE6 == UNUSED && !MEASURES ? 0 : panel->second[j]};
    sums->at[j] = score(p, sums->at[j], of_row, of_column);
  }
  if (HAS_TAIL) apply_tail(p, panel, batch, row, sums);
  for (uint32_t j = panel->inside; (RUN > 1 || GATHERED) && j < PANEL; j++) sums->at[j] = WORST_SCORE;

  const uint32_t count = GATHERED ? PANEL : panel->inside;
  Bytes to = address(p, OUT, batch, row, panel->column / RUN);
  if (RUN > 1) {
    uint32_t best = 0;
    VECTORISED for (int j = 0; j < PANEL; j++) best = max_u32(best, sort_key(sums->at[j]));
    write_element(WORD, to, FILTERED ? max_u32(best, run_key(WORST_SCORE, panel->firsts)) : best);
  } else if (count == PANEL && p->params->of[OUT].n == element_size(TYPE0)) {
    VECTORISED for (int j = 0; j < PANEL; j++)
      write_element(TYPE0, to + j * element_size(TYPE0), encoded(TYPE0, sums->at[j]));
  } else {
    for (uint32_t j = 0; j < count; j++) write_element(TYPE0, to + j * p->params->of[OUT].n, encoded(TYPE0, sums->at[j]));
  }
}
