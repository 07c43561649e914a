/* The two products on wgmma, in whose results each of 4 waves has what mma.sync would give it. It
 * reads queries, keys and values from shared memory by itself, and leaves the waves to the floats.
 */
#undef A_SIGNED
#define A_SIGNED 1
#define TILE_N 64
#include "gemm/hopper/wgmma.h"

/* Lines without a swizzle. The distances are in chunks:
 * to the next 16 bytes, and to the next 8 lines. */
XPU_FN uint64_t descriptor_of(Lines lines, uint32_t along, uint32_t across) {
  const uint32_t start = (uint32_t)__cvta_generic_to_shared(lines) >> 4 & 0x3FFFu;
  return start | along << 16 | (uint64_t)across << 32;
}

XPU_FN uint64_t describe_queries(Lines lines) { return descriptor_of(lines, QUERY_PITCH, 8); }
XPU_FN uint64_t describe_keys(Lines lines) { return descriptor_of(lines, KEY_PITCH, 8); }
XPU_FN uint64_t describe_values(Lines lines) {
  return descriptor_of(lines, PIECES * PIECE_PITCH, PIECE_PITCH / 2);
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

/* Calls add(piece, i, e, product) for each, and meanwhile() while the last are on their way. */
template <int first = 0, class Add, class Meanwhile>
XPU_FN void multiply_values(WeightFragments* weights, uint64_t values, Add add,
                            Meanwhile meanwhile) {
  if constexpr (first + AT_ONCE < WAVE_PIECES) {
    multiply_pieces<first, AT_ONCE>(weights, values, add, [] {});
    multiply_values<first + AT_ONCE>(weights, values, add, meanwhile);
  } else {
    multiply_pieces<first, WAVE_PIECES - first>(weights, values, add, meanwhile);
  }
}

template <class Add> XPU_FN void multiply_values(WeightFragments* weights, Lines values, Add add) {
  multiply_values(weights, describe_values(values), add, [] {});
}
