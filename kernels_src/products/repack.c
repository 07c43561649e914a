/* Lines of bytes in any layout, copied to lines that are aligned and padded with zeros to 16 bytes.
 *
 * A thread writes 16 bytes of each of four lines. It reads words along whichever axis has its bytes
 * side by side, and else single bytes.
 */
#include "elements.h"
#include "turns.h"

#define ALONG 1
#define ACROSS 2
#define APART 3

typedef struct {
  int64_t start, batch, line, depth; /* the source's offset and strides */
  uint32_t lines, length, pitch;
  uint32_t tiles_down, tiles_along, unused;
} Source;

/* The threads of a group, along the lines and across them. */
#define WIDE (LAYOUT == ALONG ? 32 : 8)
#define TALL (GROUP / WIDE)

XPU_FN uint32_t low_bytes(uint32_t word, int32_t count) {
  return count >= 4 ? word : count <= 0 ? 0 : word & ((1u << 8 * count) - 1);
}

/* `count` bytes from any address, then zeros. It reads only aligned words that hold one of them. */
XPU_FN void load_words(uint32_t* words, int size, Bytes p, int32_t count) {
  int32_t skew = WORD_ALIGNED ? 0 : (int32_t)((uint64_t)p % 4);
  XPU_GLOBAL const uint32_t* aligned = (XPU_GLOBAL const uint32_t*)(p - skew);
  uint32_t low = count > 0 ? aligned[0] : 0;
  UNROLLED for (int w = 0; w < size; w++) {
    uint32_t high = count > 0 && 4 * (w + 1) - skew < (count < 4 * size ? count : 4 * size) ? aligned[w + 1] : 0;
    words[w] = low_bytes((uint32_t)(((uint64_t)high << 32 | low) >> 8 * skew), count - 4 * w);
    low = high;
  }
}

/* The bytes 0 and 2 of a and of b in turns, and the bytes 1 and 3. */
XPU_FN uint32_t evens(uint32_t a, uint32_t b) { return (a & 0x00FF00FFu) | (b << 8 & 0xFF00FF00u); }
XPU_FN uint32_t odds(uint32_t a, uint32_t b) { return (a >> 8 & 0x00FF00FFu) | (b & 0xFF00FF00u); }

XPU_IMPL_SIZED_KERNEL(GROUP) repack(Bytes to, Bytes from, const Source source) {
  take_turn();
  const uint32_t self = xpu_local_id(0), tile = xpu_group_id(0) / source.tiles_along;
  /* Across the lines, 8 neighbouring threads read one sector, and 4 write two. */
  uint32_t along = LAYOUT == ALONG ? self % WIDE : self / 8 % WIDE;
  uint32_t down = LAYOUT == ALONG ? self / WIDE : self / (8 * WIDE) * 8 + self % 8;
  uint32_t batch = tile / source.tiles_down, line = 4 * (tile % source.tiles_down * TALL + down);
  uint32_t first = 16 * (xpu_group_id(0) % source.tiles_along * WIDE + along);
  if (line >= source.lines || first >= source.pitch) return;
  int32_t lines = source.lines - line, length = source.length - first;
  from += source.start + batch * source.batch + line * source.line + first * source.depth;

  uint32_t words[4][4] = {{0}};
  UNROLLED for (int i = 0; i < 4; i++) {
    if (LAYOUT == ALONG) {
      load_words(words[i], 4, from + i * source.line, i < lines ? length : 0);
    } else if (LAYOUT == ACROSS) {
      uint32_t x[4];
      UNROLLED for (int k = 0; k < 4; k++)
        load_words(&x[k], 1, from + (4 * i + k) * source.depth, 4 * i + k < length ? lines : 0);
      uint32_t pairs[2][2] = {{evens(x[0], x[1]), evens(x[2], x[3])}, {odds(x[0], x[1]), odds(x[2], x[3])}};
      UNROLLED for (int j = 0; j < 2; j++) {
        words[j][i] = (pairs[j][0] & 0xFFFFu) | pairs[j][1] << 16;
        words[j + 2][i] = pairs[j][0] >> 16 | (pairs[j][1] & 0xFFFF0000u);
      }
    } else {
      UNROLLED for (int k = 0; k < 16; k++)
        if (i < lines && k < length)
          words[i][k / 4] |= (uint32_t)from[i * source.line + k * source.depth] << k % 4 * 8;
    }
  }
  to += ((uint64_t)batch * source.lines + line) * source.pitch + first;
  UNROLLED for (int i = 0; i < 4; i++) {
    xpu_u32x4 chunk = {words[i][0], words[i][1], words[i][2], words[i][3]};
    if (i < lines) *(XPU_GLOBAL xpu_u32x4*)(to + (uint64_t)i * source.pitch) = chunk;
  }
}
