/* A block on a CPU. Its keys and its values are each the packed b of a gemm: see gemm/cpu/tile.h.
 * The namespace qk has the product of queries and keys, and pv that of weights and values. */
#include "attention/tokens.h"

#define B_SIGNED 1
#define A_SIGNED 1
namespace qk {
#include "attention/cpu/strips.h"
}
#undef A_SIGNED
#define A_SIGNED 0
enum {
  VALUE_VECTORS = HEAD_DIM % STRIP == 0 ? VECTORS : HEAD_DIM % (STRIP / 2) == 0 ? VECTORS / 2 : 1
};
namespace pv {
#undef VECTORS
#define VECTORS VALUE_VECTORS
#include "attention/cpu/strips.h"
}

using qk::IndicesOf;
using qk::load;
using qk::shuffled;
using qk::Vector;
using qk::VectorOf;
typedef VectorOf<float, 16> Piece;
typedef VectorOf<uint32_t, 16> PieceBits;

struct Block {
  uint8_t keys[BLOCK * HEAD_DIM], values[BLOCK * HEAD_DIM];
  float terms[3][BLOCK];
};
static_assert(sizeof(Block) == BLOCK_BYTES, "the host gives each block this much");

struct Token {
  union {
    Piece pieces[PIECES];
    float at[HEAD_DIM];
  };
};

XPU_FN void load_token(Token& x, int type, Bytes from) {
  VECTORISED for (int i = 0; i < HEAD_DIM; i++)
    x.at[i] = xpu_impl_float(decoded(type, read_element(type, from + i * element_size(type))));
}

XPU_FN void apply_rope(Token& x, const Attention* p, Head head, uint32_t token) {
#if HAS_ROPE
  const CosSin* cos_sin = cos_sin_of(p, head, token);
  VECTORISED for (int i = 0; i < ROPE_PAIRS; i++) {
    const float first = x.at[i], second = x.at[ROPE_PAIRS + i];
    x.at[i] = rope_element(first, second, cos_sin[i].cosine, cos_sin[i].sine, 0);
    x.at[ROPE_PAIRS + i] = rope_element(second, first, cos_sin[i].cosine, cos_sin[i].sine, 1);
  }
#endif
}

XPU_FN void load_query(Token& query, const Attention* p, Head head, uint32_t row) {
  load_token(query, Q_TYPE, row_address(p, Q, head, row));
  apply_rope(query, p, head, token_of_row(p->params, head, row));
}

XPU_FN void load_key(Token& key, const Attention* p, Head head, uint32_t position) {
  load_token(key, K_TYPE, token_address(p, K, head, position));
  apply_rope(key, p, head, token_at(head, position));
}

XPU_FN void load_anchor(Token& anchor, const Attention* p, Head head) {
  if (has_cached_anchor(head)) load_token(anchor, FLOAT32, cached_anchor_address(p, head));
  else if (!HAS_BIAS) load_key(anchor, p, head, 0);
  else anchor = {};
}

/* a + b and a - b are both the partner plus or minus itself. */
template <int distance> XPU_FN Piece butterflies(Piece x) {
  PieceBits flips;
  UNROLLED for (int i = 0; i < 16; i++) flips[i] = i & distance ? 0x80000000u : 0;
  return SHUFFLED(16, x, x, i ^ distance) + (Piece)((PieceBits)x ^ flips);
}

/* The Hadamard rotation of queries and keys. */
XPU_FN void rotate(Token& x) {
  Piece signs;
  UNROLLED for (int i = 0; i < 16; i++) signs[i] = sign_of(i);
  UNROLLED for (Piece& piece : x.pieces)
    piece = butterflies<8>(butterflies<4>(butterflies<2>(butterflies<1>(piece * signs))));
}

/* Returns the token's absmax. */
XPU_FN uint32_t quantize(uint8_t* codes, const Token& x) {
  PieceBits magnitudes = 0;
  UNROLLED for (const Piece& piece : x.pieces)
    magnitudes = __builtin_elementwise_max(magnitudes, (PieceBits)piece & 0x7FFFFFFFu);
  const uint32_t absmax = __builtin_reduce_max(magnitudes);
  const float inverse_scale = inverse_scale_of(absmax);
  VECTORISED for (int i = 0; i < HEAD_DIM; i++) codes[i] = quantized(x.at[i], inverse_scale);
  return absmax;
}

typedef uint8_t BlockCodes[BLOCK][HEAD_DIM];

XPU_FN void store_keys(Block& block, const BlockCodes& keys, uint32_t first, uint32_t end) {
  typedef VectorOf<uint8_t, qk::ADJACENT_BYTES> Adjacent;
  for (uint32_t slot = first; slot < end; slot++) {
    uint8_t* strip = block.keys + slot / qk::WIDTH * qk::WIDTH * HEAD_DIM;
    uint8_t* to = strip + qk::byte_in_strip(slot % qk::WIDTH, 0);
    UNROLLED for (int k = 0; k < HEAD_DIM; k += qk::ADJACENT_BYTES) {
      const Adjacent codes = load<Adjacent>(&keys[slot][k]) ^ (uint8_t)qk::FLIPPED;
      __builtin_memcpy(to + qk::byte_in_strip(0, k), &codes, sizeof codes);
    }
  }
}

XPU_FN uint32_t value_offset(int element) {
  return element / pv::WIDTH * pv::WIDTH * BLOCK + pv::byte_in_strip(element % pv::WIDTH, 0);
}

/* The bytes of a few neighbouring slots lie together, and are stored together where they can be. */
XPU_FN void store_values(Block& block, const BlockCodes& values, uint32_t first, uint32_t end) {
  enum { TOGETHER = pv::ADJACENT_BYTES };
  for (uint32_t slot = first; slot < end;) {
    uint8_t* to = block.values + pv::byte_in_strip(0, slot);
    if (slot % TOGETHER || slot + TOGETHER > end) {
      for (int i = 0; i < HEAD_DIM; i++)
        to[value_offset(i)] = values[slot][i] ^ (uint8_t)pv::FLIPPED;
      slot++;
      continue;
    }
    UNROLLED for (int i = 0; i < HEAD_DIM; i++) {
      UNROLLED for (int t = 0; t < TOGETHER; t++)
        to[value_offset(i) + t] = values[slot + t][i] ^ (uint8_t)pv::FLIPPED;
    }
    slot += TOGETHER;
  }
}

/* The terms are found for 16 slots at a time, so that their chains of steps overlap. The slots past
 * the end get terms too, since a weight of 0 must not meet a NaN. Their codes do not matter. */
static void quantize_block(Block& block, const Attention* p, Head head, uint32_t index) {
  const uint32_t first = max_u32(head.begin, index * BLOCK) - index * BLOCK;
  const uint32_t end = min_u32(max_u32(head.end, index * BLOCK) - index * BLOCK, BLOCK);
  Token anchor;
  load_anchor(anchor, p, head);
  uint32_t key_absmax[BLOCK] = {}, value_absmax[BLOCK] = {};
  BlockCodes keys, values;
  for (uint32_t slot = first; slot < end; slot++) {
    Token key, value;
    load_key(key, p, head, index * BLOCK + slot);
    load_token(value, V_TYPE, token_address(p, V, head, index * BLOCK + slot));
    UNROLLED for (int i = 0; i < PIECES; i++) key.pieces[i] -= anchor.pieces[i];
    rotate(key);
    key_absmax[slot] = quantize(keys[slot], key);
    value_absmax[slot] = quantize(values[slot], value);
  }
  VECTORISED for (uint32_t slot = first; slot < BLOCK; slot++) {
    block.terms[KEY_SCALE][slot] = scale_of(key_absmax[slot]);
    block.terms[VALUE_LOG][slot] = value_log_of(key_absmax[slot], value_absmax[slot]);
    block.terms[VALUE_INVERSE][slot] = inverse_scale_of(value_absmax[slot]);
  }
  store_keys(block, keys, first, end);
  store_values(block, values, first, end);
}
