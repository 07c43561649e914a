/* The gated delta rule on a CPU. A row of the strip is a vector, and the strip stays in L1. A token
 * takes one pass over it, which updates each row, and multiplies it with this token's query and the
 * next token's key. The scales of CHUNK tokens are found together, one in each lane. */
#include "loops/cpu_sums.h"
#include "recurrent/delta.h"

enum { CHUNK = 16 };
typedef float Row __attribute__((ext_vector_type(STRIP)));
typedef Row UnalignedRow __attribute__((aligned(4)));

/* Vectors of this width are passed by reference, so that no calling convention matters. */
XPU_FN void add_product(Row& sum, float factor, const Row& row) {
#ifdef XPU_IMPL_SLOW_FMA
  float* sums = (float*)&sum;
  const float* elements = (const float*)&row;
  ROLLED for (int c = 0; c < STRIP; c++) sums[c] = xpu_impl_fma(factor, elements[c], sums[c]);
#else
  sum = __builtin_elementwise_fma((Row)factor, row, sum);
#endif
}

XPU_FN void prefetch_floats(const float* x, int count) {
  UNROLLED for (int i = 0; i < count; i += 16) prefetch_l2(x + i);
}

XPU_FN float sum_of_squares(const float* x) {
  Floats sums[KEY_DIM / 16];
  UNROLLED for (int i = 0; i < KEY_DIM / 16; i++)
    sums[i] = vector_at(x + 16 * i) * vector_at(x + 16 * i);
  UNROLLED for (int count = KEY_DIM / 32; count; count /= 2) {
    UNROLLED for (int i = 0; i < count; i++) sums[i] = pair_sums(sums[2 * i], sums[2 * i + 1]);
  }
  const Floats twos = sums[0] + shuffle_xor<1>(sums[0]);
  const Floats fours = twos + shuffle_xor<2>(twos);
  return (fours[0] + fours[4]) + (fours[8] + fours[12]);
}

KERNEL(const DeltaParams params) {
  const Task task = own_task(params);
  const Sequence sequence = SEQUENCE_AT(params.batch, own_sequence(params));
  if (sequence.start == sequence.end) return;
  const float *queries = FLOATS(Q) + task.key_offset, *keys = FLOATS(K) + task.key_offset;
  const auto query_of = [&](uint32_t t) { return queries + t * params.q_stride; };
  const auto key_of = [&](uint32_t t) { return keys + t * params.k_stride; };
  const float rate = xpu_impl_exp(FLOATS(A_LOG)[task.head]), dt_bias = FLOATS(DT_BIAS)[task.head];

  Row state[KEY_DIM], key_sums[RUNS], query_sums[RUNS];
  const auto source = (const UnalignedRow*)(FLOATS(STATES) + sequence.source + task.state_offset);
  ROLLED for (int run = 0; run < RUNS; run++) {
    Row sum = 0.0f;
    ROLLED for (int i = run * RUN; i < (run + 1) * RUN; i++) {
      state[i] = sequence.has_source ? source[i] : (Row)0.0f;
      add_product(sum, key_of(sequence.start)[i], state[i]);
    }
    key_sums[run] = sum;
  }

  for (uint32_t first = sequence.start; first < sequence.end; first += CHUNK) {
    const uint32_t count = min_u32(sequence.end - first, CHUNK);
    float a[CHUNK] = {}, b[CHUNK] = {}, query_squares[CHUNK] = {}, key_squares[CHUNK] = {};
    ROLLED for (uint32_t j = 0; j < count; j++) {
      a[j] = FLOATS(A)[(first + j) * params.a_stride + task.head] + dt_bias;
      b[j] = FLOATS(B)[(first + j) * params.b_stride + task.head];
      query_squares[j] = sum_of_squares(query_of(first + j));
      key_squares[j] = sum_of_squares(key_of(first + j));
    }
    float decays[CHUNK], read_scales[CHUNK], write_scales[CHUNK], query_scales[CHUNK];
    VECTORISED for (int j = 0; j < CHUNK; j++) {
      const Scales scales = scales_of(rate, a[j], b[j], query_squares[j], key_squares[j]);
      decays[j] = scales.decay, read_scales[j] = scales.read;
      write_scales[j] = scales.write, query_scales[j] = scales.query;
    }

    ROLLED for (uint32_t j = 0; j < count; j++) {
      const uint32_t t = first + j;
      const float *query = query_of(t), *key = key_of(t);
      const float* next_key = key_of(min_u32(t + 1, sequence.end - 1));
      const float decay = decays[j];

      /* Tokens lie pages apart, where a core's own prefetcher does not follow. */
      const uint32_t ahead = min_u32(t + CHUNK, sequence.end - 1);
      prefetch_floats(query_of(ahead), KEY_DIM);
      prefetch_floats(key_of(ahead), KEY_DIM);
      prefetch_floats(FLOATS(V) + ahead * params.v_stride + task.value_offset, STRIP);
      prefetch_floats(FLOATS(Y) + result_offset(params, task, ahead), STRIP);

      Row delta = *(const UnalignedRow*)(FLOATS(V) + t * params.v_stride + task.value_offset);
      add_product(delta, -read_scales[j], SUM_OF_RUNS(key_sums));
      delta *= write_scales[j];

      ROLLED for (int run = 0; run < RUNS; run++) {
        Row query_sum = 0.0f, key_sum = 0.0f;
        _Pragma("unroll 4") for (int i = run * RUN; i < (run + 1) * RUN; i++) {
          Row row = decay * state[i];
          add_product(row, key[i], delta);
          state[i] = row;
          add_product(query_sum, query[i], row);
          add_product(key_sum, next_key[i], row);
        }
        query_sums[run] = query_sum, key_sums[run] = key_sum;
      }
      const Row y = query_scales[j] * SUM_OF_RUNS(query_sums);
      store_floats(FLOATS(Y) + result_offset(params, task, t), (const float*)&y, STRIP);
    }
  }
  const FloatPointer slot = FLOATS(STATES) + sequence.slot + task.state_offset;
  store_floats(slot, (const float*)state, KEY_DIM * STRIP);
}
