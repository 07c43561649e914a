/* A GPU's thread quantizes a piece of a token at a time. Tokens are aligned to 16 bytes. */
#include "attention/tokens.h"

typedef struct { float at[16]; } Piece;

XPU_FN Piece load_piece(int type, Bytes token, uint32_t piece) {
  const int size = element_size(type);
  token += piece * 16 * size;
  Piece x;
  UNROLLED for (int i = 0; i < 16 && size == 8; i++)
    x.at[i] = xpu_impl_float(read_element(type, token + 8 * i));
  UNROLLED for (int i = 0; i < size && size < 8; i++) {
    const Words4 chunk = ((XPU_GLOBAL const Words4*)token)[i];
    const uint32_t words[4] = {chunk.x, chunk.y, chunk.z, chunk.w};
    UNROLLED for (int j = 0; j < 16 / size; j++) {
      const uint32_t bits = size == 4 ? words[j % 4] : words[j / 2] >> j % 2 * 16 & 0xFFFFu;
      x.at[16 / size * i + j] = xpu_impl_float(decoded(type, bits));
    }
  }
  return x;
}

XPU_FN Words4 chunk_of(const float* x) {
  const Words4 chunk = {
      xpu_impl_bits(x[0]), xpu_impl_bits(x[1]), xpu_impl_bits(x[2]), xpu_impl_bits(x[3])};
  return chunk;
}

#if HAS_ROPE
enum { ROPE_TYPE = PAGED ? FLOAT32 : K_TYPE }; /* of both queries and keys */

/* The elements that rope pairs with those of a piece. Where each member of a team has one piece,
 * they are another member's, and the whole wave has to call this. */
XPU_FN Piece rope_partners(Piece own, Bytes token, uint32_t piece) {
  Piece partners;
#if defined(TEAM) && HEAD_DIM == 16 * TEAM
  UNROLLED for (int i = 0; i < 16; i++)
    partners.at[i] = xpu_impl_float(xpu_impl_exchange(xpu_impl_bits(own.at[i]), TEAM / 2));
#else
  UNROLLED for (int i = 0; i < 16; i += 4) {
    const uint32_t element = (16 * piece + i + ROPE_PAIRS) % HEAD_DIM;
    if (ROPE_TYPE != FLOAT32) {
      UNROLLED for (int j = 0; j < 4; j++) {
        Bytes partner = token + (element + j) * element_size(ROPE_TYPE);
        partners.at[i + j] = xpu_impl_float(decoded(ROPE_TYPE, read_element(ROPE_TYPE, partner)));
      }
      continue;
    }
    const Words4 chunk = ((XPU_GLOBAL const Words4*)token)[element / 4];
    const uint32_t words[4] = {chunk.x, chunk.y, chunk.z, chunk.w};
    UNROLLED for (int j = 0; j < 4; j++) partners.at[i + j] = xpu_impl_float(words[j]);
  }
#endif
  return partners;
}

/* `cos_sin` is aligned to 16 bytes. Half a head may end in the middle of a piece. */
XPU_FN Piece apply_rope(Piece x, Bytes token, uint32_t piece, XPU_GLOBAL const CosSin* cos_sin) {
  const Piece partners = rope_partners(x, token, piece);
  UNROLLED for (int i = 0; i < 16; i += 2) {
    const int is_second = 16 * piece + (PIECES % 2 ? i / 8 * 8 : 0) >= ROPE_PAIRS;
    const uint32_t first_pair = 16 * piece - (is_second ? ROPE_PAIRS : 0);
    const Words4 two = *(XPU_GLOBAL const Words4*)(cos_sin + cos_sin_column(first_pair + i));
    x.at[i] = rope_element(
        x.at[i], partners.at[i], xpu_impl_float(two.x), xpu_impl_float(two.y), is_second);
    x.at[i + 1] = rope_element(
        x.at[i + 1], partners.at[i + 1], xpu_impl_float(two.z), xpu_impl_float(two.w), is_second);
  }
  return x;
}
#endif

/* `token_row` is any row of the same token. */
XPU_FN Piece query_with_rope(Piece x, const Attention* p, Head head, uint32_t row,
                             uint32_t token_row, uint32_t piece) {
#if HAS_ROPE
  const uint32_t token = token_of_row(p->params, head, token_row);
  x = apply_rope(x, row_address(p, Q, head, row), piece, cos_sin_of(p, head, token));
#endif
  return x;
}

XPU_FN Piece load_query(const Attention* p, Head head, uint32_t row, uint32_t piece) {
  const Piece x = load_piece(Q_TYPE, row_address(p, Q, head, row), piece);
  return query_with_rope(x, p, head, row, row, piece);
}

XPU_FN Piece load_key(const Attention* p, Head head, uint32_t position, uint32_t piece) {
  Bytes key = token_address(p, K, head, position);
  const Piece x = load_piece(K_TYPE, key, piece);
#if HAS_ROPE
  return apply_rope(x, key, piece, cos_sin_of(p, head, token_at(head, position)));
#else
  return x;
#endif
}

XPU_FN Piece load_value(const Attention* p, Head head, uint32_t position, uint32_t piece) {
  return load_piece(V_TYPE, token_address(p, V, head, position), piece);
}

XPU_FN Piece load_cached_anchor(const Attention* p, Head head, uint32_t piece) {
  return load_piece(FLOAT32, cached_anchor_address(p, head), piece);
}

/* Rope turns the first key by 0, so a packed anchor can do without it. */
XPU_FN Piece load_anchor(const Attention* p, Head head, uint32_t piece) {
  Piece anchor = {{0}};
  if (has_cached_anchor(head)) anchor = load_cached_anchor(p, head, piece);
  else if (PAGED) anchor = load_key(p, head, 0, piece);
  else if (!HAS_BIAS) anchor = load_piece(K_TYPE, token_address(p, K, head, 0), piece);
  return anchor;
}

XPU_FN void store_anchor(Bytes to, uint32_t piece, Piece anchor) {
  UNROLLED for (int i = 0; i < 4; i++)
    ((XPU_GLOBAL Words4*)to)[4 * piece + i] = chunk_of(anchor.at + 4 * i);
}

/* The Hadamard rotation of queries and keys. */
XPU_FN Piece rotated(Piece x) {
  UNROLLED for (int i = 0; i < 16; i++) x.at[i] *= sign_of(i);
  UNROLLED for (int distance = 1; distance < 16; distance *= 2) {
    UNROLLED for (int i = 0; i < 16; i++) {
      if (i & distance) continue;
      const float a = x.at[i], b = x.at[i ^ distance];
      x.at[i] = a + b;
      x.at[i ^ distance] = a - b;
    }
  }
  return x;
}

XPU_FN Piece rotated_key(Piece key, Piece anchor) {
  UNROLLED for (int i = 0; i < 16; i++) key.at[i] -= anchor.at[i];
  return rotated(key);
}

XPU_FN uint32_t absmax_of(Piece x) {
  uint32_t absmax = magnitude_of(x.at[0]);
  UNROLLED for (int i = 1; i < 16; i++) {
#if defined(XPU_IMPL_CUDA) && __CUDA_ARCH__ >= 800
    asm("max.NaN.f32 %0, %0, %1;" : "+r"(absmax) : "f"(xpu_abs_f32(x.at[i])));
#else
    absmax = max_u32(absmax, magnitude_of(x.at[i]));
#endif
  }
  return absmax;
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
  UNROLLED for (int i = 2; i >= 0; i -= 2) {
    asm("cvt.pack.sat.u8.s32.b32 %0, %2, %1, %0;"
        : "+r"(word) : "r"(__float2int_rn(w[i])), "r"(__float2int_rn(w[i + 1])));
  }
  return word;
#else
  return lowest_bytes(code_of(w[0]), code_of(w[1]), code_of(w[2]), code_of(w[3]));
#endif
}

XPU_FN Words4 codes_of(Piece x, float inverse_scale) {
  uint32_t words[4];
  UNROLLED for (int w = 0; w < 4; w++) {
    const float* four = x.at + 4 * w;
    words[w] = lowest_bytes(quantized(four[0], inverse_scale), quantized(four[1], inverse_scale),
                            quantized(four[2], inverse_scale), quantized(four[3], inverse_scale));
  }
  const Words4 chunk = {words[0], words[1], words[2], words[3]};
  return chunk;
}
