/* A GPU's thread quantizes 16 elements of a token at a time. Tokens are aligned to 16 bytes. */
#include "attention/tokens.h"

typedef struct { float at[16]; } Piece;

XPU_FN Piece load_piece(int type, Bytes token, uint32_t piece) {
  const int size = element_size(type);
  token += piece * 16 * size;
  Piece x;
  UNROLLED for (int i = 0; i < 16 && size == 8; i++) x.at[i] = xpu_impl_float(read_element(type, token + 8 * i));
  UNROLLED for (int i = 0; i < size && size < 8; i++) {
    const Words4 chunk = ((XPU_GLOBAL const Words4*)token)[i];
    const uint32_t words[4] = {chunk.x, chunk.y, chunk.z, chunk.w};
    UNROLLED for (int j = 0; j < 16 / size; j++)
      x.at[16 / size * i + j] = xpu_impl_float(decoded(type, size == 4 ? words[j % 4] : words[j / 2] >> j % 2 * 16 & 0xFFFFu));
  }
  return x;
}

XPU_FN Piece rotated(Piece x) {
  UNROLLED for (int i = 0; i < 16; i++) x.at[i] *= sign_of(i);
  UNROLLED for (int distance = 1; distance < 16; distance *= 2) {
    UNROLLED for (int i = 0; i < 16; i++) {
      const float a = x.at[i], b = x.at[i ^ distance];
      if (!(i & distance)) x.at[i] = a + b, x.at[i ^ distance] = a - b;
    }
  }
  return x;
}

XPU_FN Piece load_anchor(const Attention* p, Head head, uint32_t piece) {
  Piece anchor = {{0}};
  if (has_kept_anchor(head)) anchor = load_piece(FLOAT32, anchor_address(p, head), piece);
  else if (TYPE8 == UNUSED) anchor = load_piece(TYPE2, anchor_address(p, head), piece);
  return anchor;
}

XPU_FN void store_anchor(const Attention* p, Head head, uint32_t piece, Piece anchor) {
  UNROLLED for (int i = 0; i < 16; i++) ((XPU_GLOBAL float*)address(p, ANCHOR, head.batch, head.head, 0))[16 * piece + i] = anchor.at[i];
}
XPU_FN void keep_anchor(const Attention* p, Head head, uint32_t piece) { store_anchor(p, head, piece, load_anchor(p, head, piece)); }

XPU_FN Piece rotated_key(Piece key, Piece anchor) {
  UNROLLED for (int i = 0; i < 16; i++) key.at[i] -= anchor.at[i];
  return rotated(key);
}

XPU_FN uint32_t largest_in(Piece x) {
  uint32_t peak = magnitude_of(x.at[0]);
  UNROLLED for (int i = 1; i < 16; i++) {
#if defined(XPU_IMPL_CUDA) && __CUDA_ARCH__ >= 800
    asm("max.NaN.f32 %0, %0, %1;" : "+r"(peak) : "f"(xpu_abs_f32(x.at[i])));
#else
    peak = max_u32(peak, magnitude_of(x.at[i]));
#endif
  }
  return peak;
}

XPU_FN uint32_t lowest_bytes(uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
#ifdef XPU_IMPL_CUDA
  return __byte_perm(__byte_perm(a, b, 0x40), __byte_perm(c, d, 0x40), 0x5410);
#else
  return xpu_impl_word(a, b, c, d);
#endif
}

/* Four weights as a word. From sm_86 on, one instruction rounds and packs two. */
XPU_FN uint32_t codes_of_weights(const float* w) {
#if defined(XPU_IMPL_CUDA) && __CUDA_ARCH__ >= 860
  uint32_t word = 0;
  UNROLLED for (int i = 2; i >= 0; i -= 2)
    asm("cvt.pack.sat.u8.s32.b32 %0, %2, %1, %0;" : "+r"(word) : "r"(__float2int_rn(w[i])), "r"(__float2int_rn(w[i + 1])));
  return word;
#else
  return lowest_bytes(code_of(w[0]), code_of(w[1]), code_of(w[2]), code_of(w[3]));
#endif
}

XPU_FN Words4 codes_of(Piece x, float inverse) {
  uint32_t words[4];
  UNROLLED for (int w = 0; w < 4; w++) {
    const float* four = x.at + 4 * w;
    words[w] = lowest_bytes(quantized(four[0], inverse), quantized(four[1], inverse), quantized(four[2], inverse), quantized(four[3], inverse));
  }
  const Words4 chunk = {words[0], words[1], words[2], words[3]};
  return chunk;
}
