/* The order of xpu/reference/sums.py on a CPU's vectors. Arrays are aligned, in whole vectors. */
typedef float Floats __attribute__((ext_vector_type(16)));
typedef int32_t Integers __attribute__((ext_vector_type(16)));
#define LANE_NUMBERS ((Integers){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15})

XPU_FN Floats evens(Floats a, Floats b) {
  return __builtin_shufflevector(a, b, 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
}
XPU_FN Floats odds(Floats a, Floats b) {
  return __builtin_shufflevector(a, b, 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31);
}
XPU_FN Floats pair_sums(Floats a, Floats b) { return evens(a, b) + odds(a, b); }

/* A vector with `fill` from lane `count` on. */
XPU_FN Floats padded(Floats x, int64_t count, float fill) { return LANE_NUMBERS < (int32_t)count ? x : (Floats)fill; }
XPU_FN Floats vector_at(const float* v) { return *(const Floats*)v; }

/* Two levels of the tree. -0.0 fills it, which changes no sum. */
template <class Term> XPU_FN void sum_in_fours(const float* v, int64_t count, Term term, float* sums) {
  const auto add = [&](int64_t j, bool is_whole) __attribute__((always_inline)) {
    Floats x[4];
    UNROLLED for (int i = 0; i < 4; i++) {
      x[i] = term(v + j + 16 * i);
      if (!is_whole) x[i] = padded(x[i], count - j - 16 * i, -0.0f);
    }
    *(Floats*)(sums + j / 4) = pair_sums(pair_sums(x[0], x[1]), pair_sums(x[2], x[3]));
  };
  int64_t j = 0;
  ROLLED for (; j + 64 <= count; j += 64) add(j, true);
  if (j < count) add(j, false);
}

/* `term` makes a vector of terms from a place in v. `sums` has room for a quarter of v, and may be v.
 * Both have room for a multiple of 64. */
template <class Term> XPU_FN float pairwise_sum(const float* v, int64_t count, Term term, float* sums) {
  sum_in_fours(v, count, term, sums);
  for (count = (count + 3) / 4; count > 16; count = (count + 3) / 4) sum_in_fours(sums, count, vector_at, sums);
  Floats x = vector_at(sums);
  UNROLLED for (int step = 0; step < 4; step++) x = pair_sums(x, x);
  return x[0];
}
