/* AMX's tile instructions in plain C, as Intel's manual defines them for tiles of 16 rows of 64 bytes. */
#include <immintrin.h>
#include <stdint.h>
#include <string.h>

static __thread union { float sums[16][16]; uint16_t halves[16][32]; } tiles[8];

static float widened(uint16_t half) { return (union { uint32_t bits; float value; }){(uint32_t)half << 16}.value; }

static void multiply(int sum, int a, int b) {
    for (int m = 0; m < 16; m++)
        for (int k = 0; k < 32; k++)
            for (int n = 0; n < 16; n++)
                tiles[sum].sums[m][n] += widened(tiles[a].halves[m][k]) * widened(tiles[b].halves[k / 2][2 * n + k % 2]);
}

#undef _tile_loadd
#undef _tile_stored
#undef _tile_dpbf16ps
#define _tile_loadd(tile, from, stride) \
    for (int row = 0; row < 16; row++) memcpy(tiles[tile].sums[row], (const char *)(from) + row * (stride), 64)
#define _tile_stored(tile, to, stride) \
    for (int row = 0; row < 16; row++) memcpy((char *)(to) + row * (stride), tiles[tile].sums[row], 64)
#define _tile_dpbf16ps multiply
#define _tile_loadconfig(config) (void)(config)
#define _tile_release()
