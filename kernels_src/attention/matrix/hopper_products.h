/* The two products on wgmma, in whose results each of 4 waves has what mma.sync would give it. It
 * reads queries, keys and values from shared memory by itself, and leaves the waves to the floats.
 */
#undef A_SIGNED
#define A_SIGNED 1
#define TILE_N 64
#include "gemm/hopper/wgmma.h"

/* For lines without a swizzle, in chunks: to the next 16 bytes, and to the next 8 lines. */
XPU_FN uint64_t pitches(uint32_t along, uint32_t across) {
  return along << 16 | (uint64_t)across << 32;
}

XPU_FN uint64_t key_pitches(void) { return pitches(KEY_PITCH, 8); }
XPU_FN uint64_t value_pitches(void) { return pitches(PIECES * PIECE_PITCH, PIECE_PITCH / 2); }

XPU_FN uint32_t start_of(Lines lines) {
  return (uint32_t)__cvta_generic_to_shared(lines) >> 4 & 0x3FFFu;
}

XPU_FN uint64_t describe_queries(Lines lines) { return start_of(lines) | pitches(QUERY_PITCH, 8); }
XPU_FN uint64_t describe_keys(Lines lines) { return start_of(lines) | key_pitches(); }
XPU_FN uint64_t describe_values(Lines lines) { return start_of(lines) | value_pitches(); }

/* From the descriptor of a block's keys to that of its values. */
XPU_FN uint64_t values_after(uint64_t keys) {
  return keys + (FIRST_VALUE + value_pitches() - key_pitches());
}

/* Registers must have their values before the fence, or the products run one by one. */
template <int count> XPU_FN void define_registers(uint32_t (&words)[count]) {
  UNROLLED for (int i = 0; i < count; i++) asm volatile("" : "=r"(words[i]) :: "memory");
}

/* It calls meanwhile() while the product is on its way. */
template <class Meanwhile>
XPU_FN void multiply_keys(Dots* dots, uint64_t queries, uint64_t keys, Meanwhile meanwhile) {
  uint32_t sums[32];
  define_registers(sums);
  wgmma_fence();
  UNROLLED for (int slice = 0; slice < SLICES; slice++)
    wgmma_async(sums, queries + 2 * slice * QUERY_PITCH, keys + 2 * slice * KEY_PITCH, slice);
  wgmma_commit();
  meanwhile();
  wgmma_wait<0>();
  fence_sums(sums);
  UNROLLED for (int i = 0; i < 32; i++) dots->at[i / 2 % 2][i / 8][i / 4 % 2 * 2 + i % 2] = sums[i];
}

XPU_FN void multiply_keys(Dots* dots, Lines queries, Lines keys) {
  multiply_keys(dots, describe_queries(queries), describe_keys(keys), [] {});
}

XPU_FN float scaled(uint32_t dot, float scale) { return (float)(int32_t)dot * scale; }

/* The lists of names start after three operands, and the weights follow them. */
#define WGMMA_VALUES(width, weights)                                                            \
  XPU_FN void wgmma_values(uint32_t (&sums)[width / 2], pv::Fragment a, uint64_t b,             \
                           uint32_t accumulates) {                                              \
    uint32_t unused;                                                                            \
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0;\n"                                      \
                 "wgmma.mma_async.sync.aligned.m64n" #width "k32.s32.u8.s8 "                    \
                 "{" NAMES_##width "}, {" weights "}, %0, p; }"                                 \
                 : "+l"(b), "+r"(accumulates), "=r"(unused) SUMS_##width                        \
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w) : "memory");                          \
  }
WGMMA_VALUES(32, "%19,%20,%21,%22")
WGMMA_VALUES(64, "%35,%36,%37,%38")
WGMMA_VALUES(96, "%51,%52,%53,%54")
WGMMA_VALUES(128, "%67,%68,%69,%70")

/* `count` pieces from `first` on. The instruction takes them in pairs. */
template <int first, int count, class Add, class Meanwhile>
XPU_FN void multiply_pieces(WeightFragments* weights, uint64_t values, Add add,
                            Meanwhile meanwhile) {
  uint32_t sums[(count + 1) / 2 * 16];
  define_registers(sums);
  UNROLLED for (auto& a : weights->slices)
    asm volatile("" : "+r"(a.x), "+r"(a.y), "+r"(a.z), "+r"(a.w) :: "memory");
  wgmma_fence();
  UNROLLED for (int s = 0; s < KEY_SLICES; s++)
    wgmma_values(sums, weights->slices[s], values + (2 * s * PIECES + first) * PIECE_PITCH, s);
  wgmma_commit();
  meanwhile();
  wgmma_wait<0>();
  UNROLLED for (int i = 0; i < 8 * count; i++) {
    asm volatile("" : "+r"(sums[i]) :: "memory");
    add(first + i / 8, i / 2 % 2, i / 4 % 2 * 2 + i % 2, (float)(int32_t)sums[i]);
  }
}

/* Calls add(piece, i, e, product) for each, and meanwhile() while the first are on their way. */
template <int first = 0, class Add, class Meanwhile>
XPU_FN void multiply_values(WeightFragments* weights, uint64_t values, Add add,
                            Meanwhile meanwhile) {
  enum { COUNT = first + AT_ONCE < WAVE_PIECES ? AT_ONCE : WAVE_PIECES - first };
  multiply_pieces<first, COUNT>(weights, values, add, meanwhile);
  if constexpr (first + COUNT < WAVE_PIECES)
    multiply_values<first + COUNT>(weights, values, add, [] {});
}

template <class Add> XPU_FN void multiply_values(WeightFragments* weights, Lines values, Add add) {
  multiply_values(weights, describe_values(values), add, [] {});
}
