/* A team quantizes a token, a piece to each member. The whole group calls these functions. */
#define TEAM \
  (HEAD_DIM <= 32 ? 2 : HEAD_DIM <= 64 ? 4 : HEAD_DIM <= 128 ? 8 : HEAD_DIM <= 256 ? 16 : 32)
#include "attention/pieces.h"
#include "loops/teams.h"

enum { TEAMS = GROUP / TEAM };

/* The teams take tokens in rounds. */
XPU_FN uint32_t own_token(uint32_t round) { return round * TEAMS + xpu_local_id(0) % GROUP / TEAM; }

/* Spare members repeat the last piece, and store nothing. */
XPU_FN uint32_t own_piece(void) { return min_u32(team_member(), PIECES - 1); }
XPU_FN int has_piece(void) { return team_member() < PIECES; }
XPU_FN uint32_t team_absmax(Piece x) { return lanes_merge(MAX_WORD, absmax_of(x), 1, TEAM); }

XPU_FN float team_dot(Piece query, Piece anchor) {
  const float own = has_piece() ? piece_dot(query.at, anchor.at) : 0.0f;
  return xpu_impl_float(lanes_merge(ADD_FLOATS, xpu_impl_bits(own), 1, TEAM));
}

/* A member's share of a quantized token. The values' codes are in the lowest bytes. */
struct Token {
  Words4 key;
  uint32_t values[16];
  float terms[3];
};

XPU_FN Token token_of(Piece key, Piece value) {
  const uint32_t key_absmax = team_absmax(key), value_absmax = team_absmax(value);
  const float value_inverse = inverse_scale_of(value_absmax);
  Token token = {codes_of(key, inverse_scale_of(key_absmax))};
  UNROLLED for (int i = 0; i < 16; i++) token.values[i] = quantized(value.at[i], value_inverse);
  token.terms[KEY_SCALE] = scale_of(key_absmax);
  token.terms[VALUE_LOG] = value_log_of(key_absmax, value_absmax);
  token.terms[VALUE_INVERSE] = value_inverse;
  return token;
}

/* The three parts of a block, which need not be in the same memory. */
struct BlockParts { Lines keys, values, terms; };

/* Each byte of a value goes to a line of its own. */
XPU_FN void store_token(BlockParts block, Token token, uint32_t slot) {
  const uint32_t piece = own_piece(), byte = value_byte(slot);
  block.keys[piece * KEY_PITCH + slot / 16 * 16 + line_of_column(slot % 16)] = token.key;
  uint8_t* line = (uint8_t*)(block.values + (byte / 16 * PIECES + piece) * PIECE_PITCH) + byte % 16;
  UNROLLED for (int i = 0; i < 16; i++) line[16 * value_line(line_of_column(i))] = token.values[i];
  if (piece) return;
  UNROLLED for (int i = 0; i < 3; i++) ((float*)block.terms)[i * BLOCK + slot] = token.terms[i];
}

/* `count` blocks from `first_block` on, which go `pitch` chunks apart. The values go to shared
 * memory. Slots that a cache already holds stay as they are. */
XPU_FN void quantize_blocks(BlockParts to, uint32_t pitch, const Attention* p, Head head,
                            Piece anchor, uint32_t first_block, uint32_t count) {
  _Pragma("unroll 2") for (uint32_t first = 0; first < count * BLOCK; first += TEAMS) {
    const uint32_t index = first + own_token(0), position = first_block * BLOCK + index;
    const uint32_t skip = index / BLOCK * pitch;
    if (index >= count * BLOCK) break; /* Whole waves do. */
    const Piece key = rotated_key(load_key(p, head, position, own_piece()), anchor);
    const Token token = token_of(key, load_value(p, head, position, own_piece()));
    if (has_piece() && position >= head.begin)
      store_token({to.keys + skip, to.values + skip, to.terms + skip}, token, index % BLOCK);
  }
}

/* On Hopper, asks L2 for 64 tokens, which address_of(i) finds. The whole group calls this. */
template <class AddressOf> XPU_FN void prefetch_tokens(int type, AddressOf address_of) {
#if __CUDA_ARCH__ == 900
  const uint32_t lines = cdiv(HEAD_DIM * element_size(type), 128);
  UNROLLED for (uint32_t first = 0; first < 64 * lines; first += GROUP) {
    const uint32_t i = first + xpu_local_id(0);
    if (i >= 64 * lines) break;
    prefetch_l2(address_of(i / lines) + i % lines * 128);
  }
#endif
}
