/* A block on a CPU. Its keys and its values are each the packed b of a gemm: see gemm/cpu/tile.h. */
#include "attention/tokens.h"

#define SIGNED2 1
#define SIGNED1 1
namespace scores {
#include "attention/cpu/strips.h"
}
#undef SIGNED1
#define SIGNED1 0
enum { VALUE_VECTORS = DIM % STRIP == 0 ? VECTORS : DIM % (STRIP / 2) == 0 ? VECTORS / 2 : 1 };
namespace values {
#undef VECTORS
#define VECTORS VALUE_VECTORS
#include "attention/cpu/strips.h"
}

using scores::load;
using scores::shuffled;
using scores::IndicesOf;
using scores::Vector;
using scores::VectorOf;
typedef VectorOf<float, 16> Piece;
typedef VectorOf<uint32_t, 16> PieceBits;

struct Block {
  uint8_t keys[BLOCK * DIM], values[BLOCK * DIM];
  float terms[3][BLOCK];
};

struct Token { union { Piece pieces[PIECES]; float at[DIM]; }; };

XPU_FN void load_token(Token& x, int type, Bytes from) {
  VECTORISED for (int i = 0; i < DIM; i++) x.at[i] = xpu_impl_float(decoded(type, read_element(type, from + i * element_size(type))));
}

/* a + b and a - b are both the partner plus or minus itself. */
template <int distance> XPU_FN Piece butterflies(Piece x) {
  PieceBits flips;
  UNROLLED for (int i = 0; i < 16; i++) flips[i] = i & distance ? 0x80000000u : 0;
  return SHUFFLED(16, x, x, i ^ distance) + (Piece)((PieceBits)x ^ flips);
}

XPU_FN void rotate(Token& x) {
  Piece signs;
  UNROLLED for (int i = 0; i < 16; i++) signs[i] = sign_of(i);
  UNROLLED for (Piece& piece : x.pieces) piece = butterflies<8>(butterflies<4>(butterflies<2>(butterflies<1>(piece * signs))));
}

/* Gives the peak. */
XPU_FN uint32_t quantize(uint8_t* codes, const Token& x) {
  PieceBits peaks = 0;
  UNROLLED for (const Piece& piece : x.pieces) peaks = __builtin_elementwise_max(peaks, (PieceBits)piece & 0x7FFFFFFFu);
  const uint32_t peak = __builtin_reduce_max(peaks);
  const float inverse = inverse_scale_of(peak);
  VECTORISED for (int i = 0; i < DIM; i++) codes[i] = quantized(x.at[i], inverse);
  return peak;
}

XPU_FN void load_anchor(Token& anchor, const Attention* p, Head head) {
  if (has_kept_anchor(head)) load_token(anchor, FLOAT32, anchor_address(p, head));
  else if (TYPE8 == UNUSED) load_token(anchor, TYPE2, anchor_address(p, head));
  else anchor = {};
}

/* Tokens go 16 at a time, whose chains of steps overlap. Past the end, only the terms matter. */
static void quantize_block(Block& block, const Attention* p, Head head, uint32_t index) {
  const uint32_t first = max_u32(head.begin, index * BLOCK) - index * BLOCK;
  const uint32_t end = min_u32(max_u32(head.end, index * BLOCK) - index * BLOCK, BLOCK);
  Token anchor;
  load_anchor(anchor, p, head);
  uint32_t key_peaks[BLOCK] = {}, value_peaks[BLOCK] = {};
  uint8_t keys[BLOCK][DIM], values[BLOCK][DIM];
  for (uint32_t token = first; token < end; token++) {
    Token key, value;
    load_token(key, TYPE2, token_address(p, K, head, index * BLOCK + token));
    load_token(value, TYPE3, token_address(p, V, head, index * BLOCK + token));
    UNROLLED for (int i = 0; i < PIECES; i++) key.pieces[i] -= anchor.pieces[i];
    rotate(key);
    key_peaks[token] = quantize(keys[token], key), value_peaks[token] = quantize(values[token], value);
  }
  VECTORISED for (uint32_t token = first; token < BLOCK; token++) {
    block.terms[KEY_SCALE][token] = scale_of(key_peaks[token]);
    block.terms[VALUE_LOG][token] = value_log_of(key_peaks[token], value_peaks[token]);
    block.terms[VALUE_INVERSE][token] = inverse_scale_of(value_peaks[token]);
  }
  for (uint32_t token = first; token < end; token++) {
    uint8_t* to = block.keys + token / scores::WIDTH * scores::WIDTH * DIM + scores::byte_in_strip(token % scores::WIDTH, 0);
    UNROLLED for (int k = 0; k < DIM; k += scores::ADJACENT_BYTES) {
      auto codes = load<VectorOf<uint8_t, scores::ADJACENT_BYTES>>(&keys[token][k]) ^ (uint8_t)scores::FLIPPED;
      __builtin_memcpy(to + scores::byte_in_strip(0, k), &codes, sizeof codes);
    }
  }
  enum { TOGETHER = values::ADJACENT_BYTES };
  for (uint32_t token = first; token < end;) {
    uint8_t* to = block.values + values::byte_in_strip(0, token);
    const auto place = [](int i) { return i / values::WIDTH * values::WIDTH * BLOCK + values::byte_in_strip(i % values::WIDTH, 0); };
    if (token % TOGETHER || token + TOGETHER > end) {
      for (int i = 0; i < DIM; i++) to[place(i)] = values[token][i] ^ (uint8_t)values::FLIPPED;
      token++;
      continue;
    }
    UNROLLED for (int i = 0; i < DIM; i++) {
      UNROLLED for (int t = 0; t < TOGETHER; t++) to[place(i) + t] = values[token + t][i] ^ (uint8_t)values::FLIPPED;
    }
    token += TOGETHER;
  }
}
