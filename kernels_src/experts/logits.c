/* LOGITS = X @ WEIGHT.T in float32, for `items` tokens, `limit` experts and rows of `length`.
 *
 * Product i of a logit joins the running sum i % 32, and those are then added in pairs. A team of
 * 32 threads, or a CPU's vector of 32 lanes, keeps the sums of TEAM_TOKENS by TEAM_EXPERTS logits
 * in registers. A group has DOWN by ACROSS such tiles, which find each other's rows in the cache.
 */
enum { SUMS = 32, LOGITS_HELD = TEAM_TOKENS * TEAM_EXPERTS };
typedef XPU_GLOBAL const float* Row;
typedef struct { uint32_t token, expert; } Corner;

XPU_FN Corner corner_of(const Sizes* sizes, uint32_t team) {
  const uint32_t groups_across = cdiv(sizes->limit, ACROSS * TEAM_EXPERTS);
  const Corner corner = {(xpu_group_id(0) / groups_across * DOWN + team % DOWN) * TEAM_TOKENS,
                         (xpu_group_id(0) % groups_across * ACROSS + team / DOWN) * TEAM_EXPERTS};
  return corner;
}

/* Past the edge, it is the last row again. */
XPU_FN Row row_of(Bytes matrix, uint32_t row, uint32_t rows, uint32_t length) {
  return (Row)matrix + (uint64_t)min_u32(row, rows - 1) * length;
}

XPU_FN void store_logit(Bytes logits, const Sizes* sizes, Corner corner, uint32_t i, float logit) {
  const uint32_t token = corner.token + i / TEAM_EXPERTS;
  const uint32_t expert = corner.expert + i % TEAM_EXPERTS;
  if (token < sizes->items && expert < sizes->limit)
    ((XPU_GLOBAL float*)logits)[(uint64_t)token * sizes->limit + expert] = logit;
}

XPU_FN float sum_in_pairs(float* sums) {
  UNROLLED for (int count = SUMS / 2; count; count /= 2) {
    UNROLLED for (int j = 0; j < SUMS / 2; j++)
      if (j < count) sums[j] = sums[2 * j] + sums[2 * j + 1];
  }
  return sums[0];
}

#if CPU
#include "loops/cpu_sums.h"

XPU_FN Floats fused(Floats a, Floats b, Floats c) {
#ifdef XPU_IMPL_SLOW_FMA
  VECTORISED for (int j = 0; j < 16; j++) c[j] = xpu_impl_fma(a[j], b[j], c[j]);
  return c;
#else
  return __builtin_elementwise_fma(a, b, c);
#endif
}

/* Without AVX-512, registers hold only one token's sums. */
#ifdef __AVX512F__
enum { TOKENS_AT_ONCE = TEAM_TOKENS };
#else
enum { TOKENS_AT_ONCE = 1 };
#endif

XPU_FN void find_logits(Bytes logits, Bytes x, Bytes weight, const Sizes* sizes, Corner corner) {
  const uint32_t length = sizes->length;
  Row tokens[TOKENS_AT_ONCE], experts[TEAM_EXPERTS];
  UNROLLED for (int t = 0; t < TOKENS_AT_ONCE; t++)
    tokens[t] = row_of(x, corner.token + t, sizes->items, length);
  UNROLLED for (int e = 0; e < TEAM_EXPERTS; e++)
    experts[e] = row_of(weight, corner.expert + e, sizes->limit, length);

  Floats halves[TOKENS_AT_ONCE * TEAM_EXPERTS][2] = {};
  uint64_t k = 0;
  ROLLED for (; k + SUMS <= length; k += SUMS) {
    UNROLLED for (int half = 0; half < 2; half++) {
      UNROLLED for (int i = 0; i < TOKENS_AT_ONCE * TEAM_EXPERTS; i++)
        halves[i][half] =
            fused(vector_at(tokens[i / TEAM_EXPERTS] + k + 16 * half),
                  vector_at(experts[i % TEAM_EXPERTS] + k + 16 * half), halves[i][half]);
    }
  }
  UNROLLED for (int i = 0; i < TOKENS_AT_ONCE * TEAM_EXPERTS; i++) {
    float sums[SUMS];
    __builtin_memcpy(sums, halves[i], sizeof sums);
    ROLLED for (uint32_t j = 0; k + j < length; j++)
      sums[j] =
          xpu_impl_fma(tokens[i / TEAM_EXPERTS][k + j], experts[i % TEAM_EXPERTS][k + j], sums[j]);
    store_logit(logits, sizes, corner, i, sum_in_pairs(sums));
  }
}

KERNEL(const Sizes sizes) {
  ROLLED for (uint32_t team = 0; team < DOWN * ACROSS; team++) {
    Corner corner = corner_of(&sizes, team);
    const uint32_t end = min_u32(corner.token + TEAM_TOKENS, sizes.items);
    ROLLED for (; corner.token < end && corner.expert < sizes.limit; corner.token += TOKENS_AT_ONCE)
      find_logits(POINTER(LOGITS), POINTER(X), POINTER(WEIGHT), &sizes, corner);
  }
}

#else
#include "latency.h"

enum { ROUND = LOGITS_HELD < 16 ? LOGITS_HELD : 16 }; /* logits that a team finishes at once */

/* A thread starts the loads of up to AHEAD steps before it uses the first. */
XPU_FN void add_steps(float* sums, const Row* tokens, const Row* experts, uint32_t k, int steps) {
  float x[AHEAD][TEAM_TOKENS], w[AHEAD][TEAM_EXPERTS];
  UNROLLED for (int s = 0; s < AHEAD; s++) {
    UNROLLED for (int e = 0; e < TEAM_EXPERTS; e++)
      if (s < steps) w[s][e] = (experts[e] + k)[s * SUMS];
    UNROLLED for (int t = 0; t < TEAM_TOKENS; t++)
      if (s < steps) x[s][t] = (tokens[t] + k)[s * SUMS];
  }
  UNROLLED for (int s = 0; s < AHEAD; s++) {
    UNROLLED for (int i = 0; i < LOGITS_HELD; i++)
      if (s < steps)
        sums[i] = xpu_impl_fma(x[s][i / TEAM_EXPERTS], w[s][i % TEAM_EXPERTS], sums[i]);
  }
}

LATENCY_KERNEL(const Sizes sizes) {
  XPU_SHARED float partials[DOWN * ACROSS][ROUND][SUMS + 1];
  const uint32_t team = xpu_local_id(0) / SUMS;
  const uint32_t lane = xpu_local_id(0) % SUMS;
  const Corner corner = corner_of(&sizes, team);
  Row tokens[TEAM_TOKENS], experts[TEAM_EXPERTS];
  UNROLLED for (int t = 0; t < TEAM_TOKENS; t++)
    tokens[t] = row_of(POINTER(X), corner.token + t, sizes.items, sizes.length);
  UNROLLED for (int e = 0; e < TEAM_EXPERTS; e++)
    experts[e] = row_of(POINTER(WEIGHT), corner.expert + e, sizes.limit, sizes.length);
#if __CUDA_ARCH__ >= 900 /* A decode's weight is on its way while the kernel before still runs. */
  ROLLED for (uint32_t k = 32 * lane; !corner.token && k < sizes.length; k += 32 * SUMS) {
    UNROLLED for (int e = 0; e < TEAM_EXPERTS; e++) prefetch_l2(experts[e] + k);
  }
#endif
  wait_for_previous_grid();

  float sums[LOGITS_HELD] = {0.0f};
  uint32_t k = lane;
  ROLLED for (; k + (AHEAD - 1) * SUMS < sizes.length; k += AHEAD * SUMS)
    add_steps(sums, tokens, experts, k, AHEAD);
  ROLLED for (; AHEAD > 8 && k + 7 * SUMS < sizes.length; k += 8 * SUMS)
    add_steps(sums, tokens, experts, k, 8);
  ROLLED for (; AHEAD > 1 && k < sizes.length; k += SUMS) add_steps(sums, tokens, experts, k, 1);

  UNROLLED for (int first = 0; first < LOGITS_HELD; first += ROUND) {
    UNROLLED for (int i = 0; i < ROUND; i++) partials[team][i][lane] = sums[first + i];
    xpu_barrier();
    if (lane < ROUND) {
      float terms[SUMS];
      UNROLLED for (int j = 0; j < SUMS; j++) terms[j] = partials[team][lane][j];
      store_logit(POINTER(LOGITS), &sizes, corner, first + lane, sum_in_pairs(terms));
    }
    xpu_barrier();
  }
}
#endif
