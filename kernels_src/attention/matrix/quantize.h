/* A team quantizes a token, a piece to each member. The whole group calls these functions. */
#include "attention/pieces.h"

#define TEAM (DIM <= 32 ? 2 : DIM <= 64 ? 4 : DIM <= 128 ? 8 : 16)
#include "loops/teams.h"

enum { TOKENS_AT_ONCE = GROUP / TEAM };
XPU_FN uint32_t own_token(uint32_t round) { return round * TOKENS_AT_ONCE + xpu_local_id(0) % GROUP / TEAM; }

/* Spare members repeat the last piece, and store nothing. */
XPU_FN uint32_t own_piece(void) { return min_u32(team_member(), PIECES - 1); }
XPU_FN int has_piece(void) { return team_member() < PIECES; }
XPU_FN uint32_t peak_in_team(Piece x) { return lanes_merge(MAX_WORD, largest_in(x), 1, TEAM); }

/* A member's share. The values' codes are in the lowest bytes. */
struct Token { Words4 key; uint32_t values[16]; float terms[3]; };

XPU_FN Token token_of(Piece key, Piece value) {
  const uint32_t key_peak = peak_in_team(key), value_peak = peak_in_team(value);
  const float inverse = inverse_scale_of(value_peak);
  Token token = {codes_of(key, inverse_scale_of(key_peak))};
  UNROLLED for (int i = 0; i < 16; i++) token.values[i] = quantized(value.at[i], inverse);
  token.terms[KEY_SCALE] = scale_of(key_peak), token.terms[VALUE_LOG] = value_log_of(key_peak, value_peak), token.terms[VALUE_INVERSE] = inverse;
  return token;
}

/* Into its place in a block. Each byte of a value goes to a line of its own. */
XPU_FN void store_token(Lines keys, Lines values, Lines terms, Token token, uint32_t place) {
  const uint32_t piece = own_piece();
  keys[piece * KEY_PITCH + place / 16 * 16 + slot_of(place % 16)] = token.key;
  uint8_t* line = (uint8_t*)(values + (place_of(place) / 16 * PIECES + piece) * PIECE_PITCH) + place_of(place) % 16;
  UNROLLED for (int i = 0; i < 16; i++) line[16 * value_line(slot_of(i))] = token.values[i];
  if (piece) return;
  UNROLLED for (int i = 0; i < 3; i++) ((float*)terms)[i * BLOCK + place] = token.terms[i];
}

/* So many blocks from this one on, which lie `pitch` chunks apart. The values are in shared memory. */
XPU_FN void quantize_blocks(Lines keys, Lines values, Lines terms, uint32_t pitch, const Attention* p, Head head, uint32_t block, uint32_t count) {
  const Piece anchor = load_anchor(p, head, own_piece());
  _Pragma("unroll 2") for (uint32_t first = 0; first < count * BLOCK; first += TOKENS_AT_ONCE) {
    const uint32_t index = first + own_token(0), position = block * BLOCK + index, skip = index / BLOCK * pitch;
    if (index >= count * BLOCK) break; /* Whole waves do. */
    const Piece key = rotated_key(load_piece(TYPE2, token_address(p, K, head, position), own_piece()), anchor);
    const Token token = token_of(key, load_piece(TYPE3, token_address(p, V, head, position), own_piece()));
    if (has_piece() && (!CACHED || position >= head.begin)) store_token(keys + skip, values + skip, terms + skip, token, index % BLOCK);
  }
}
