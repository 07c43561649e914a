/* The gated delta rule on a GPU. The strip stays in registers: a thread has one run of the rows of
 * COLUMNS columns, and the runs of a column lie in one warp, four lanes apart.
 *
 * Tokens come in chunks. A team of RUNS neighbouring threads fetches one token while the chunk
 * before is worked on, finds its scales, and puts it into shared memory. The group then steps
 * through the chunk. A step waits only for the sum of the key's runs. The sums of the query's runs
 * go to shared memory, and each team adds up those of its token at the end.
 *
 * A batch's few LONG sequences have a launch of their own, which is built for latency. Four warps
 * step, one for each of a multiprocessor's schedulers, and four more only fetch. */
#include "latency.h"
#include "recurrent/delta.h"

enum { THREADS = LONG ? GROUP / 2 : GROUP }; /* that step. Teams past a CHUNK have no token. */
enum { COLUMNS = STRIP * RUNS / THREADS, QUADS = RUN / 4 };
/* A warp's sums of one token are padded, so that a team reads them from different banks. */
enum { WARP_SUMS = 36 * COLUMNS, TOKEN_SUMS = THREADS / 32 * WARP_SUMS };

typedef struct __attribute__((aligned(16))) { float of[4]; } Quad;
typedef struct __attribute__((aligned(4 * COLUMNS))) { float of[COLUMNS]; } Columns;

#define EACH_COLUMN(c) UNROLLED for (int c = 0; c < COLUMNS; c++)
#define EACH_ROW(i) UNROLLED for (int i = 0; i < RUN; i++)
#if LONG /* Unrolled, a step decays the state while the step before waits for its sums. */
#define STEPS _Pragma("unroll 8")
#define DELTA_KERNEL LATENCY_KERNEL
#else
#define STEPS ROLLED
#define DELTA_KERNEL KERNEL
#endif

/* A team member's part of a token: one run of q and of k, and four columns of v. */
typedef struct { float query[RUN], key[RUN], value[4], a, b; Quad gates; } Fetched;

/* Adds `count` values over RUNS threads that are `spacing` apart. The whole group must call it. */
XPU_FN void add_runs(float* values, int count, uint32_t spacing, XPU_SHARED_PTR float* scratch) {
#if XPU_NATIVE_LANES
  UNROLLED for (uint32_t distance = spacing; distance < RUNS * spacing; distance *= 2) {
    UNROLLED for (int c = 0; c < count; c++)
      values[c] += xpu_impl_float(xpu_impl_exchange(xpu_impl_bits(values[c]), distance));
  }
#else
  /* They are volatile because PoCL moves a plain load across the barrier that follows it. */
  XPU_SHARED_PTR volatile float* slots = scratch;
  const uint32_t tid = xpu_local_id(0), first = tid & ~((RUNS - 1) * spacing);
  UNROLLED for (int c = 0; c < count; c++) slots[c * GROUP + tid] = values[c];
  xpu_barrier();
  UNROLLED for (int c = 0; c < count; c++) {
    float runs[RUNS];
    UNROLLED for (int r = 0; r < RUNS; r++) runs[r] = slots[c * GROUP + first + r * spacing];
    values[c] = SUM_OF_RUNS(runs);
  }
  xpu_barrier();
#endif
}

XPU_FN float sum_of_squares(const float* x) {
  float sums[RUN];
  EACH_ROW(i) sums[i] = x[i] * x[i];
  UNROLLED for (int count = RUN / 2; count; count /= 2) {
    EACH_ROW(i) if (i < count) sums[i] = sums[2 * i % RUN] + sums[(2 * i + 1) % RUN];
  }
  return sums[0];
}

/* A vector in shared memory has the first four rows of each run, then the next four, and so on. */
XPU_FN void put_run(XPU_SHARED_PTR Quad* vector, uint32_t run, const float* x) {
  UNROLLED for (int i = 0; i < QUADS; i++) {
    const Quad quad = {{x[4 * i], x[4 * i + 1], x[4 * i + 2], x[4 * i + 3]}};
    vector[i * RUNS + run] = quad;
  }
}

XPU_FN void get_run(float* x, XPU_SHARED_PTR const Quad* vector, uint32_t run) {
  UNROLLED for (int i = 0; i < QUADS; i++) {
    const Quad quad = vector[i * RUNS + run];
    UNROLLED for (int j = 0; j < 4; j++) x[4 * i + j] = quad.of[j];
  }
}

XPU_FN Columns times_state(const float* x, const Columns* state) {
  Columns sums = {{0.0f}};
  EACH_ROW(i) EACH_COLUMN(c) sums.of[c] = xpu_impl_fma(x[i], state[i].of[c], sums.of[c]);
  return sums;
}

/* A team past the end of the sequence takes its last token again. */
#define FETCH(fetched, wanted)                                                                   \
  do {                                                                                           \
    const uint32_t token = min_u32(wanted, sequence.end - 1);                                    \
    const uint32_t row = task.key_offset + member * RUN, quad = task.value_offset + member * 4;  \
    load_floats(fetched.query, FLOATS(Q) + token * params.q_stride + row, RUN);                  \
    load_floats(fetched.key, FLOATS(K) + token * params.k_stride + row, RUN);                    \
    load_floats(fetched.value, FLOATS(V) + token * params.v_stride + quad, 4);                   \
    fetched.a = FLOATS(A)[token * params.a_stride + task.head];                                  \
    fetched.b = FLOATS(B)[token * params.b_stride + task.head];                                  \
  } while (0)

/* A team member adds up the query's runs for four columns of the team's token. */
XPU_FN void finish(FloatPointer y, XPU_SHARED_PTR const Columns* sums, uint32_t member,
                   float scale) {
  float results[4];
  UNROLLED for (int j = 0; j < 4; j++) {
    const uint32_t held = member * (4 / COLUMNS) + j / COLUMNS; /* the `columns` that has it */
    const uint32_t first_run = held / 4 * (WARP_SUMS / COLUMNS) + held % 4;
    float runs[RUNS];
    UNROLLED for (int r = 0; r < RUNS; r++) runs[r] = sums[first_run + 4 * r].of[j % COLUMNS];
    results[j] = scale * SUM_OF_RUNS(runs);
  }
  store_floats(y + member * 4, results, 4);
}

/* At most MAX_LONG sequences can have more than this share of the tokens. */
XPU_FN int is_long(DeltaParams params, Bytes cu_seqlens, uint32_t index) {
  const BatchShape batch = params.batch;
  const uint32_t share = bound_at(batch, cu_seqlens, batch.num_seqs) / (MAX_LONG + 1);
  const uint32_t start = bound_at(batch, cu_seqlens, index);
  return bound_at(batch, cu_seqlens, index + 1) > start + max_u32(share, params.short_length);
}

/* The sequence of this group's turn, or num_seqs if this launch has none for it. */
XPU_FN uint32_t find_sequence(DeltaParams params, Bytes cu_seqlens) {
  const uint32_t num_seqs = params.batch.num_seqs, own = own_sequence(params);
  if (!LONG) return is_long(params, cu_seqlens, own) ? num_seqs : own;
  uint32_t found = num_seqs, seen = 0;
  _Pragma("unroll 8") for (uint32_t index = 0; index < num_seqs; index++) {
    if (is_long(params, cu_seqlens, index) && seen++ == own_turn(params)) found = index;
  }
  return found;
}

DELTA_KERNEL(const DeltaParams params) {
  XPU_SHARED Quad queries[CHUNK][KEY_DIM / 4], keys[CHUNK][KEY_DIM / 4], gates[CHUNK];
  XPU_SHARED Columns values[CHUNK][STRIP / COLUMNS], query_sums[CHUNK][TOKEN_SUMS / COLUMNS];
  XPU_SHARED float scratch[XPU_NATIVE_LANES ? 1 : COLUMNS * GROUP];

  if (!params.batch.reads_early) wait_for_previous_grid();
  const Task task = own_task(params);
  const uint32_t index = find_sequence(params, POINTER(CU_SEQLENS));
  const Sequence sequence = SEQUENCE_AT(params.batch, min_u32(index, params.batch.num_seqs - 1));
  const int has_tokens = index < params.batch.num_seqs && sequence.start < sequence.end;
#if LONG && defined(XPU_IMPL_CUDA) /* The vote shows the compiler that lanes agree. */
  const int steps = __all_sync(0xFFFFFFFFu, xpu_local_id(0) < THREADS);
#else
  const int steps = !LONG || xpu_local_id(0) < THREADS;
#endif
  const int fetches = !LONG || !steps;
  const uint32_t tid = xpu_local_id(0) % THREADS, warp = tid / 32, lane = tid % 32;
  const uint32_t team = tid / RUNS, member = tid % RUNS;
  const uint32_t run = lane / 4, columns = warp * 4 + lane % 4;
  const uint32_t own_sums = warp * (WARP_SUMS / COLUMNS) + lane;
  const FloatPointer own_state =
      FLOATS(STATES) + task.state_offset + run * RUN * STRIP + columns * COLUMNS;

  Columns state[RUN];
  EACH_ROW(i) EACH_COLUMN(c) state[i].of[c] = 0.0f;
  if (steps && has_tokens && sequence.has_source) {
    EACH_ROW(i) load_floats(state[i].of, own_state + sequence.source + i * STRIP, COLUMNS);
  }
  const float rate = xpu_impl_exp(FLOATS(A_LOG)[task.head]), dt_bias = FLOATS(DT_BIAS)[task.head];
  if (params.batch.reads_early) wait_for_previous_grid();
  if (!has_tokens) return;
  Fetched fetched;
  if (!LONG) FETCH(fetched, sequence.start + team);

  uint32_t own_token = sequence.end; /* the team's, in the last chunk that was stepped through */
  float query_scale = 0.0f;
  ROLLED for (uint32_t first = sequence.start; first < sequence.end; first += CHUNK) {
    const uint32_t count = min_u32(sequence.end - first, CHUNK);
    if (fetches) {
      if (LONG) FETCH(fetched, first + team);
      float squares[2] = {sum_of_squares(fetched.query), sum_of_squares(fetched.key)};
      add_runs(squares, 2, 1, scratch);
      const Scales scales = scales_of(rate, fetched.a + dt_bias, fetched.b, squares[0], squares[1]);
      const Quad own_gates = {{scales.decay, scales.read, scales.write, scales.query}};
      fetched.gates = own_gates;
    } else {
      const Fetched nothing = {{0.0f}}; /* Its registers are then free during the steps. */
      fetched = nothing;
    }
    xpu_barrier();
    if (fetches && team < CHUNK) {
      put_run(queries[team], member, fetched.query);
      put_run(keys[team], member, fetched.key);
      UNROLLED for (int j = 0; j < 4; j++)
        values[team][member * (4 / COLUMNS) + j / COLUMNS].of[j % COLUMNS] = fetched.value[j];
      if (!member) gates[team] = fetched.gates;
    }
    if (own_token < sequence.end)
      finish(FLOATS(Y) + result_offset(params, task, own_token), query_sums[team], member,
             query_scale);
    xpu_barrier();
    if (!LONG && first + CHUNK < sequence.end) FETCH(fetched, first + CHUNK + team);
    if (!steps) continue;
    if (team < CHUNK) own_token = first + team, query_scale = gates[team].of[3];

    /* A step ends with the next key's product. After a chunk's last step, that goes unused. */
    float key[RUN], query[RUN];
    get_run(key, keys[0], run);
    Columns recalled = times_state(key, state);
    add_runs(recalled.of, COLUMNS, 4, scratch);
    STEPS for (uint32_t t = 0; t < count; t++) {
      const Quad gate = gates[t];
      const float decay = gate.of[0], read = gate.of[1], write = gate.of[2];
      Columns delta = values[t][columns];
      EACH_COLUMN(c) delta.of[c] = write * xpu_impl_fma(-read, recalled.of[c], delta.of[c]);
      EACH_ROW(i) EACH_COLUMN(c)
        state[i].of[c] = xpu_impl_fma(key[i], delta.of[c], decay * state[i].of[c]);
      get_run(key, keys[(t + 1) % CHUNK], run);
      recalled = times_state(key, state);
      add_runs(recalled.of, COLUMNS, 4, scratch);
      get_run(query, queries[t], run);
      query_sums[t][own_sums] = times_state(query, state);
    }
  }
  xpu_barrier();
  if (own_token < sequence.end)
    finish(FLOATS(Y) + result_offset(params, task, own_token), query_sums[team], member,
           query_scale);
  if (steps) {
    EACH_ROW(i) store_floats(own_state + sequence.slot + i * STRIP, state[i].of, COLUMNS);
  }
}
