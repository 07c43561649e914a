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

/* The vector at v[j], with `fill` from v[count] on. */
XPU_FN Floats padded(const float* v, int64_t j, int64_t count, float fill) {
  return LANE_NUMBERS < (int32_t)(count - j) ? *(const Floats*)(v + j) : (Floats)fill;
}

/* Two levels of the tree. -0.0 fills it, which changes no sum, and neither does 0.0 among squares. */
XPU_FN void sum_in_fours(const float* v, int64_t count, int squares, float* sums) {
  const auto add = [&](int64_t j, auto vector_at) {
    Floats x[4];
    UNROLLED for (int i = 0; i < 4; i++) x[i] = vector_at(j + 16 * i), x[i] = squares ? x[i] * x[i] : x[i];
    *(Floats*)(sums + j / 4) = pair_sums(pair_sums(x[0], x[1]), pair_sums(x[2], x[3]));
  };
  int64_t j = 0;
  ROLLED for (; j + 64 <= count; j += 64) add(j, [&](int64_t at) { return *(const Floats*)(v + at); });
  if (j < count) add(j, [&](int64_t at) { return padded(v, at, count, -0.0f); });
}

/* `sums` has room for a quarter of v, and may be v. Both have room for a multiple of 64. */
XPU_FN float pairwise_sum(const float* v, int64_t count, int squares, float* sums) {
  sum_in_fours(v, count, squares, sums);
  for (count = (count + 3) / 4; count > 16; count = (count + 3) / 4) sum_in_fours(sums, count, 0, sums);
  Floats x = *(const Floats*)sums;
  UNROLLED for (int step = 0; step < 4; step++) x = pair_sums(x, x);
  return x[0];
}
