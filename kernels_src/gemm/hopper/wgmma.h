/* wgmma: a warpgroup multiplies 64 rows by TILE_N columns, 32 bytes deep, from shared memory.
 *
 * The instruction names each of a thread's sums, and C cannot count in a string. So here is a list
 * for each width, which is the one before it and 8 more. Operands 0 to 2 are the inputs.
 */
#include "gemm/signs.h"

enum { STEP = 128 };   /* bytes of K in one TMA box, which is the width of its swizzle */
enum { WGMMA_K = 32 }; /* bytes of K in one wgmma */

#define NAMES_16 "%3,%4,%5,%6,%7,%8,%9,%10"
#define NAMES_32 NAMES_16 ",%11,%12,%13,%14,%15,%16,%17,%18"
#define NAMES_48 NAMES_32 ",%19,%20,%21,%22,%23,%24,%25,%26"
#define NAMES_64 NAMES_48 ",%27,%28,%29,%30,%31,%32,%33,%34"
#define NAMES_80 NAMES_64 ",%35,%36,%37,%38,%39,%40,%41,%42"
#define NAMES_96 NAMES_80 ",%43,%44,%45,%46,%47,%48,%49,%50"
#define NAMES_112 NAMES_96 ",%51,%52,%53,%54,%55,%56,%57,%58"
#define NAMES_128 NAMES_112 ",%59,%60,%61,%62,%63,%64,%65,%66"
#define NAMES_144 NAMES_128 ",%67,%68,%69,%70,%71,%72,%73,%74"
#define NAMES_160 NAMES_144 ",%75,%76,%77,%78,%79,%80,%81,%82"
#define NAMES_176 NAMES_160 ",%83,%84,%85,%86,%87,%88,%89,%90"
#define NAMES_192 NAMES_176 ",%91,%92,%93,%94,%95,%96,%97,%98"
#define NAMES_208 NAMES_192 ",%99,%100,%101,%102,%103,%104,%105,%106"
#define NAMES_224 NAMES_208 ",%107,%108,%109,%110,%111,%112,%113,%114"
#define NAMES_240 NAMES_224 ",%115,%116,%117,%118,%119,%120,%121,%122"
#define NAMES_256 NAMES_240 ",%123,%124,%125,%126,%127,%128,%129,%130"

#define SUM(i) , "+r"(sums[i])
#define EIGHT(i) SUM(i) SUM(i + 1) SUM(i + 2) SUM(i + 3) SUM(i + 4) SUM(i + 5) SUM(i + 6) SUM(i + 7)
#define SUMS_16 EIGHT(0)
#define SUMS_32 SUMS_16 EIGHT(8)
#define SUMS_48 SUMS_32 EIGHT(16)
#define SUMS_64 SUMS_48 EIGHT(24)
#define SUMS_80 SUMS_64 EIGHT(32)
#define SUMS_96 SUMS_80 EIGHT(40)
#define SUMS_112 SUMS_96 EIGHT(48)
#define SUMS_128 SUMS_112 EIGHT(56)
#define SUMS_144 SUMS_128 EIGHT(64)
#define SUMS_160 SUMS_144 EIGHT(72)
#define SUMS_176 SUMS_160 EIGHT(80)
#define SUMS_192 SUMS_176 EIGHT(88)
#define SUMS_208 SUMS_192 EIGHT(96)
#define SUMS_224 SUMS_208 EIGHT(104)
#define SUMS_240 SUMS_224 EIGHT(112)
#define SUMS_256 SUMS_240 EIGHT(120)

#define WGMMA_OF(width)                                                                       \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0;\n"                                      \
               "wgmma.mma_async.sync.aligned.m64n" #width "k32.s32" SIGNS                     \
               " {" NAMES_##width "}, %0, %1, p; }"                                           \
               : "+l"(a), "+l"(b), "+r"(accumulates) SUMS_##width :: "memory")
#define WGMMA(width) WGMMA_OF(width)

/* Describes rows of 128 bytes in TMA's 128-byte swizzle. Groups of 8 are 1024 bytes apart. */
XPU_FN uint64_t smem_descriptor(uint32_t address) {
  return (address & 0x3FFFFu) >> 4 | 1ull << 16 | (1024ull >> 4) << 32 | 1ull << 62;
}

/* Starts to add a product to the sums. If `accumulates` is 0, it replaces them. */
XPU_FN void wgmma_async(uint32_t (&sums)[TILE_N / 2], uint64_t a, uint64_t b,
                        uint32_t accumulates) {
  WGMMA(TILE_N);
}

XPU_FN void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
XPU_FN void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int pending> XPU_FN void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(pending) : "memory");
}

/* Keeps the compiler from reading the sums any earlier. */
XPU_FN void fence_sums(uint32_t (&sums)[TILE_N / 2]) {
  UNROLLED for (int i = 0; i < TILE_N / 2; i++) asm volatile("" : "+r"(sums[i]) :: "memory");
}
