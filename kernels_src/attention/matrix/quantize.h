/* A team quantizes a token, a piece to each member. The whole group calls these functions. */
#include "attention/pieces.h"

#define TEAM (DIM <= 32 ? 2 : DIM <= 64 ? 4 : DIM <= 128 ? 8 : 16)
#include "loops/teams.h"

enum { TOKENS_AT_ONCE = GROUP / TEAM };

/* Spare members repeat the last piece, and store nothing. */
XPU_FN uint32_t own_piece(void) { return min_u32(team_member(), PIECES - 1); }
XPU_FN int has_piece(void) { return team_member() < PIECES; }
XPU_FN uint32_t peak_in_team(Piece x) { return lanes_merge(MAX_WORD, largest_in(x), 1, TEAM); }

/* So many blocks from this one on, which lie `pitch` chunks apart. The values are in shared memory,
 * since each byte goes to a line of its own. */
XPU_FN void quantize_blocks(Lines all_keys, Lines all_values, Lines all_terms, uint32_t pitch, const Attention* p, Head head, uint32_t block, uint32_t count) {
  const uint32_t piece = own_piece();
  const Piece anchor = load_anchor(p, head, piece);
  _Pragma("unroll 2") for (uint32_t first = 0; first < count * BLOCK; first += TOKENS_AT_ONCE) {
    const uint32_t index = first + xpu_local_id(0) % GROUP / TEAM, token = index % BLOCK, position = block * BLOCK + index;
    if (index >= count * BLOCK) break; /* Whole waves do. */
    const Lines keys = all_keys + index / BLOCK * pitch, values = all_values + index / BLOCK * pitch;
    float* terms = (float*)(all_terms + index / BLOCK * pitch);
    const Piece key = rotated_key(load_piece(TYPE2, token_address(p, K, head, position), piece), anchor);
    const Piece value = load_piece(TYPE3, token_address(p, V, head, position), piece);
    const uint32_t key_peak = peak_in_team(key), value_peak = peak_in_team(value);
    if ((CACHED && position < head.begin) || !has_piece()) continue;

    keys[piece * KEY_PITCH + token / 16 * 16 + slot_of(token % 16)] = codes_of(key, inverse_scale_of(key_peak));
    const float inverse = inverse_scale_of(value_peak);
    uint8_t* line = (uint8_t*)(values + (place_of(token) / 16 * PIECES + piece) * PIECE_PITCH) + place_of(token) % 16;
    UNROLLED for (int i = 0; i < 16; i++) line[16 * value_line(slot_of(i))] = quantized(value.at[i], inverse);
    if (piece) continue;
    terms[KEY_SCALE * BLOCK + token] = scale_of(key_peak);
    terms[VALUE_LOG * BLOCK + token] = value_log_of(key_peak, value_peak);
    terms[VALUE_INVERSE * BLOCK + token] = inverse;
  }
}
