/* Passes over rows on a GPU. A team has a row, and each member CHUNKS chunks of a round.
 *
 * A BAND of neighbouring lanes takes CHUNKS consecutive runs of BAND chunks. So a run is whole cache
 * sectors, and a band's share is a subtree of a sum, which the team merges with one value from each.
 * A CLUSTER of groups holds a row in consecutive parts. A FULL row fills every thread's array, and a
 * RAGGED one may end inside a chunk.
 */
#include "loops/teams.h"
#include "loops/clusters.h"

#define SPAN (CHUNKS * WIDTH)
#define EACH(j) UNROLLED for (int j = 0; j < SPAN; j++)
#define EACH_INSIDE EACH
#define EACH_SLOWLY EACH
#define ROW_ARRAY(name) float name[SPAN]

/* Element j of a thread's array is this far past its first, which is in `first_column`. */
XPU_FN uint32_t distance_of(int j) { return j / WIDTH * BAND * WIDTH + j % WIDTH; }

XPU_FN uint32_t first_column(const Row* row) {
  const uint32_t chunk = team_member() / BAND * BAND * CHUNKS + team_member() % BAND;
  return (row->round + cluster_rank()) * TEAM * SPAN + chunk * WIDTH;
}

XPU_FN int is_inside(int k, const Row* row, int j) {
  return FULL || (int32_t)distance_of(RAGGED ? j : j - j % WIDTH) < (int32_t)(length_of(k, row) - first_column(row));
}

XPU_FN Bytes address_of(int k, const Row* row, int j) {
  const int64_t step = mode_of(k) == ADJACENT ? size_of(k) : row->layout->step[k];
  return row->place.address[k] + first_column(row) * step + distance_of(j) * step;
}

typedef struct { Chunk chunk[CHUNKS]; } Fetched;

XPU_FN Fetched fetch(int k, const Row* row) {
  Fetched x;
  UNROLLED for (int i = 0; i < CHUNKS; i++) {
    x.chunk[i] = zero_chunk();
    if (mode_of(k) == CONSTANT) {
      UNROLLED for (int j = 0; j < WIDTH; j++) x.chunk[i].word[j] = row->layout->value[k];
    } else if (mode_of(k) == ADJACENT) {
      if (is_inside(k, row, i * WIDTH)) x.chunk[i] = load_aligned(k, address_of(k, row, i * WIDTH));
    } else {
      UNROLLED for (int j = i * WIDTH; j < (i + 1) * WIDTH; j++)
        if (is_inside(k, row, j)) insert_bits(k, &x.chunk[i], j % WIDTH, load_bits(k, address_of(k, row, j)));
    }
  }
  return x;
}

XPU_FN float value_of(int k, const Fetched* x, int j) {
  return xpu_impl_float(element(k, &x->chunk[j / WIDTH], j % WIDTH));
}

XPU_FN void read_row(int k, const Row* row, float* v) {
  const Fetched x = fetch(k, row);
  EACH(j) v[j] = value_of(k, &x, j);
}

XPU_FN const float* round_of(int k, const Row* row, float* v) {
  if (!HELD) read_row(k, row, v);
  return v;
}

XPU_FN Chunk chunk_of(int k, const float* v, int i) {
  uint32_t values[WIDTH];
  UNROLLED for (int j = 0; j < WIDTH; j++) values[j] = xpu_impl_bits(v[i * WIDTH + j]);
  return encode_chunk(k, values);
}

#define WRITE_ROW(k, j, value) do { EACH(j) v[j] = value; store_row(k, row, v); } while (0)
XPU_FN void store_row(int k, const Row* row, const float* v) {
  if (FULL && TEAM < GROUP && !row->length) return;
  UNROLLED for (int i = 0; i < CHUNKS; i++) {
    const Chunk chunk = chunk_of(k, v, i);
    if (mode_of(k) == ADJACENT) {
      if (is_inside(k, row, i * WIDTH)) store_aligned(k, address_of(k, row, i * WIDTH), &chunk);
    } else {
      UNROLLED for (int j = i * WIDTH; j < (i + 1) * WIDTH; j++)
        if (is_inside(k, row, j)) store_bits(k, address_of(k, row, j), element_bits(k, &chunk, j % WIDTH));
    }
  }
}

XPU_FN void round_like(int k, const Row* row, float* v) {
  Fetched x;
  UNROLLED for (int i = 0; i < CHUNKS; i++) x.chunk[i] = chunk_of(k, v, i);
  EACH(j) v[j] = value_of(k, &x, j);
}

XPU_FN void clear_outside(const Row* row, float* v) {
  if (!is_inside(0, row, SPAN - 1)) {
    EACH(j) v[j] = is_inside(0, row, j) ? v[j] : 0.0f;
  }
}

XPU_FN int leads_team(const Row* row) { return row->length && team_member() == 0 && cluster_rank() == 0; }

/* Of the terms that are inside the row of operand k. */
XPU_FN uint32_t round_merge(int how, Row* row, int k, const uint32_t* terms) {
  uint32_t runs[CHUNKS];
  UNROLLED for (int i = 0; i < CHUNKS; i++) {
    uint32_t chunk[WIDTH];
    UNROLLED for (int j = i * WIDTH; j < (i + 1) * WIDTH; j++)
      chunk[j % WIDTH] = !RAGGED || is_inside(k, row, j) ? terms[j] : neutral(how);
    MERGE_IN_PAIRS(how, chunk, WIDTH);
    runs[i] = RAGGED || is_inside(k, row, i * WIDTH) ? chunk[0] : neutral(how);
    if (how == ADD_FLOATS) runs[i] = lanes_merge(how, runs[i], 1, BAND);
  }
  MERGE_IN_PAIRS(how, runs, CHUNKS);
  if (how != ADD_FLOATS) runs[0] = lanes_merge(how, runs[0], 1, BAND);
  const uint32_t turn = row->merges++;
  return cluster_merge(how, turn, team_merge(how, row->scratch + turn % 2 * TEAM_WORDS, runs[0]));
}

XPU_FN float round_sum(Row* row, const float* v, int squares, float centre) {
  uint32_t terms[SPAN];
  EACH(j) terms[j] = xpu_impl_bits(squares ? (v[j] - centre) * (v[j] - centre) : v[j]);
  return xpu_impl_float(round_merge(ADD_FLOATS, row, 0, terms));
}

XPU_FN float round_max(Row* row, const float* v) {
  uint32_t terms[SPAN];
  EACH(j) terms[j] = xpu_impl_bits(v[j]);
  return xpu_impl_float(round_merge(MAX_FLOAT, row, 0, terms));
}

XPU_FN uint32_t round_max_abs(int k, Row* row, const float* v) {
  uint32_t terms[SPAN];
  EACH(j) terms[j] = xpu_impl_bits(v[j]) & 0x7FFFFFFFu;
  return round_merge(MAX_WORD, row, k, terms);
}

/* Merges take turns with two parts. Without lanes, a rotation goes through a third. */
#define SCRATCH_WORDS (2 * TEAM_WORDS + (PADDED < 0 || XPU_NATIVE_LANES ? 0 : GROUP * SPAN))

#define ROW_KERNEL                                                                             \
  KERNEL_OF_CLUSTERS(Layout layout) {                                                          \
    XPU_SHARED uint32_t scratch[SCRATCH_WORDS];                                                \
    const Pointers pointers = POINTERS;                                                        \
    const uint32_t index = team_row() / CLUSTER, live = TEAM == GROUP || index < layout.size;  \
    Row row = {&layout, locate(&layout, pointers, live ? index : 0), live ? layout.length : 0, \
               0, HELD ? 1 : cdiv(layout.length, TEAM * SPAN), scratch, 0};                    \
    ROW_ARRAY(v);                                                                              \
    enter_cluster();                                                                           \
    wait_for_previous_grid();                                                                  \
    process(&row, v);                                                                          \
    leave_cluster(row.merges);                                                                 \
  }
