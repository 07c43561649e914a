/* AMX's instructions in plain C++, after the pseudocode and the faults in Intel's manual. It goes
 * before a kernel's text, and takes the place of clang's builtins. A fault ends the process.
 *
 * It is stricter than the hardware in one way: tiles must be released before they are configured
 * again, since a kernel that forgot that would slow every later switch of threads.
 */
extern "C" int dprintf(int file, const char* format, ...);
extern "C" void abort();

namespace stand_in {
#define INSTRUCTION __attribute__((noinline)) static
enum { TILES = 8, MAX_ROWS = 16, MAX_BYTES = 64 };

struct Tile {
  int rows, bytes;
  unsigned char data[MAX_ROWS][MAX_BYTES];
};
struct State {
  bool is_configured;
  int start_row;
  Tile tiles[TILES];
};

INSTRUCTION State& state() {
  static thread_local State own;
  State* address = &own;
  __asm__("" : "+r"(address)); /* See xpu_impl_item in kernels_src/xpu/cpu.h. */
  return *address;
}

static void require(bool holds, const char* fault) {
  if (holds) return;
  dprintf(2, "AMX would fault: %s\n", fault);
  abort();
}

INSTRUCTION void release() { state() = {}; }

INSTRUCTION void configure(const void* from) {
  const unsigned char* config = (const unsigned char*)from;
  require(config[0] <= 1, "#GP, there is no such palette");
  if (!config[0]) return release();
  require(!state().is_configured, "the tiles were not released");
  for (int i = 2; i < 64; i++) {
    const bool is_used = (i >= 16 && i < 16 + 2 * TILES) || (i >= 48 && i < 48 + TILES);
    require(is_used || !config[i], "#GP, a reserved byte is set");
  }
  state() = {true, config[1]};
  for (int i = 0; i < TILES; i++) {
    Tile& tile = state().tiles[i];
    tile.rows = config[48 + i];
    tile.bytes = config[16 + 2 * i] | config[17 + 2 * i] << 8;
    require(tile.rows <= MAX_ROWS && tile.bytes <= MAX_BYTES, "#GP, a tile is too large");
    require(!tile.rows == !tile.bytes, "#GP, a tile has only one of its sizes");
  }
}

static Tile& valid(int index) {
  require(state().is_configured, "#UD, the tiles are not configured");
  require(index < TILES && state().tiles[index].rows, "#UD, there is no such tile");
  return state().tiles[index];
}

static Tile& of_words(int index) {
  require(valid(index).bytes % 4 == 0, "#UD, a tile's rows are not whole words");
  return valid(index);
}

static int take_start_row(const Tile& tile) {
  const int row = state().start_row;
  require(row < tile.rows, "#UD, the start row is past the tile");
  state().start_row = 0;
  return row;
}

INSTRUCTION void zero(int index) {
  __builtin_memset(valid(index).data, 0, sizeof(Tile::data));
  state().start_row = 0;
}

INSTRUCTION void load(int index, const void* from, long pitch) {
  Tile& tile = of_words(index);
  for (int row = take_start_row(tile); row < tile.rows; row++)
    __builtin_memcpy(tile.data[row], (const char*)from + row * pitch, tile.bytes);
}

INSTRUCTION void store(int index, void* to, long pitch) {
  const Tile& tile = of_words(index);
  for (int row = take_start_row(tile); row < tile.rows; row++)
    __builtin_memcpy((char*)to + row * pitch, tile.data[row], tile.bytes);
}

template <class A, class B> INSTRUCTION void multiply(int sums_index, int a_index, int b_index) {
  require(sums_index != a_index && sums_index != b_index && a_index != b_index,
          "#UD, a tile is named twice");
  Tile &sums = of_words(sums_index), &a = of_words(a_index), &b = of_words(b_index);
  require(sums.rows == a.rows && sums.bytes == b.bytes && a.bytes == 4 * b.rows,
          "#UD, the shapes do not match");
  for (int n = 0; n < sums.bytes / 4; n++) {
    short column[MAX_BYTES] = {};
    for (int k = 0; k < a.bytes; k++) column[k] = (B)b.data[k / 4][4 * n + k % 4];
    for (int m = 0; m < sums.rows; m++) {
      int dot = 0;
      for (int k = 0; k < MAX_BYTES; k++) dot += (A)a.data[m][k] * column[k];
      ((unsigned*)sums.data[m])[n] += dot;
    }
  }
  state().start_row = 0;
}
}

#define __AMX_INT8__ 1
#define __builtin_ia32_tile_loadconfig stand_in::configure
#define __builtin_ia32_tilerelease stand_in::release
#define __builtin_ia32_tilezero stand_in::zero
#define __builtin_ia32_tileloadd64 stand_in::load
#define __builtin_ia32_tilestored64 stand_in::store
#define __builtin_ia32_tdpbsud stand_in::multiply<signed char, unsigned char>
#define __builtin_ia32_tdpbusd stand_in::multiply<unsigned char, signed char>
