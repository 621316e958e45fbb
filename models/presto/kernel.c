/* Presto's encoder for one pixel at a time, so that its tokens never leave the core's cache.
 *
 * kernel.py derives every table from encoder.py, and checks the result against it. Products take bfloat16 and
 * accumulate in float32; the residual stream stays float32. A "pair" is two bfloat16 in 32 bits, the unit that the
 * dot-product instructions take. Heads are 16 wide: one vector of floats.
 */
#include <immintrin.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,avx512bf16,amx-tile,amx-bf16")

#define UNROLL _Pragma("GCC unroll 16")
#define INLINE static inline __attribute__((always_inline))

/* ROWS holds the longest series' 218 tokens, rounded up for whole tiles. */
enum { ROWS = 256, PANEL = 64, HEAD = 16, INPUTS = 17, LANDCOVER = 9, LOCATION = 10, TERRAIN = 7 };

typedef uint32_t pair;

/* weights is (panel, input pair, PANEL), with the preceding norm's scale and shift folded in. */
typedef struct { const pair *weights; const float *bias; } Linear;
typedef struct { Linear qkv, proj, fc1, fc2; } Block;

/* A row of the four tables has 4 x width floats: a term of a token, then that term through the first norm and qkv. */
typedef struct {
    int64_t width, hidden, depth, amx;
    const float *inputs, *offsets, *months, *positions, *gelu;
    const int64_t *slot_group, *slot_step, *first_input;
    const Block *blocks;
} Model;

typedef struct { float *x, *panel, *scores; pair *narrow, *hidden, *query, *key, *value, *weights; } Scratch;

INLINE __m512 dot(__m512 sum, __m512i a, __m512i b) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }
INLINE __m512i narrow(__m512 low, __m512 high) { return (__m512i)_mm512_cvtne2ps_pbh(high, low); }
INLINE __m512 load(const float *from) { return _mm512_loadu_ps(from); }
INLINE __m512 all(float value) { return _mm512_set1_ps(value); }

INLINE void rows_by_vectors(int rows, const pair *a, int pairs, const pair *b, const float *bias, float *out) {
    __m512 sum[6][4];
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int c = 0; c < 4; c++) sum[r][c] = load(bias + 16 * c);
    for (int k = 0; k < pairs; k++) {
        __m512i column[4];
        UNROLL for (int c = 0; c < 4; c++) column[c] = _mm512_loadu_si512(b + k * PANEL + 16 * c);
        UNROLL for (int r = 0; r < rows; r++) {
            __m512i value = _mm512_set1_epi32(a[r * pairs + k]);
            UNROLL for (int c = 0; c < 4; c++) sum[r][c] = dot(sum[r][c], value, column[c]);
        }
    }
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int c = 0; c < 4; c++) _mm512_store_ps(out + r * PANEL + 16 * c, sum[r][c]);
}

static void panel_by_tiles(const pair *a, int n, int pairs, const pair *b, const float *bias, float *out) {
    __asm__ volatile("" ::: "memory"); /* Tile loads do not tell the compiler what they read. */
    for (int r = 0; r < n; r += 32)
        for (int c = 0; c < PANEL; c += 32) {
            _tile_loadd(0, bias + c, 0);
            _tile_loadd(1, bias + c + 16, 0);
            _tile_loadd(2, bias + c, 0);
            _tile_loadd(3, bias + c + 16, 0);
            for (int k = 0; k < pairs; k += 16) {
                _tile_loadd(4, a + r * pairs + k, 4 * pairs);
                _tile_loadd(6, b + k * PANEL + c, 4 * PANEL);
                _tile_dpbf16ps(0, 4, 6);
                _tile_loadd(7, b + k * PANEL + c + 16, 4 * PANEL);
                _tile_dpbf16ps(1, 4, 7);
                if (r + 16 >= n) continue;
                _tile_loadd(5, a + (r + 16) * pairs + k, 4 * pairs);
                _tile_dpbf16ps(2, 5, 6);
                _tile_dpbf16ps(3, 5, 7);
            }
            _tile_stored(0, out + r * PANEL + c, 4 * PANEL);
            _tile_stored(1, out + r * PANEL + c + 16, 4 * PANEL);
            _tile_stored(2, out + (r + 16) * PANEL + c, 4 * PANEL);
            _tile_stored(3, out + (r + 16) * PANEL + c + 16, 4 * PANEL);
        }
    __asm__ volatile("" ::: "memory");
}

/* out (n, PANEL) = the layer's outputs from `first` on, for a (n, inputs). It may work on a few rows beyond n. */
static void panel(const Model *m, const pair *a, int n, int inputs, Linear layer, int first, float *out) {
    int pairs = inputs / 2, r = 0;
    const pair *b = layer.weights + first * pairs;
    if (m->amx) return panel_by_tiles(a, n, pairs, b, layer.bias + first, out);
    for (; n - r > 3; r += 6) rows_by_vectors(6, a + r * pairs, pairs, b, layer.bias + first, out + r * PANEL);
    if (r < n) rows_by_vectors(3, a + r * pairs, pairs, b, layer.bias + first, out + r * PANEL);
}

static void add_layer(const Model *m, const pair *a, int n, int inputs, Linear layer, Scratch *s) {
    for (int first = 0; first < m->width; first += PANEL) {
        panel(m, a, n, inputs, layer, first, s->panel);
        for (int t = 0; t < n; t++) UNROLL for (int c = 0; c < PANEL; c += 16) {
            float *x = s->x + t * m->width + first + c;
            _mm512_store_ps(x, load(x) + load(s->panel + t * PANEL + c));
        }
    }
}

INLINE __m512 inverse_deviation(const float *x, int width, __m512 *mean) {
    __m512 sum = all(0), squares = all(0);
    for (int c = 0; c < width; c += 16) sum += load(x + c);
    *mean = all(_mm512_reduce_add_ps(sum) / width);
    for (int c = 0; c < width; c += 16) squares += (load(x + c) - *mean) * (load(x + c) - *mean);
    __m128 variance = _mm_set_ss(_mm512_reduce_add_ps(squares) / width + 1e-5f);
    return _mm512_broadcastss_ps(_mm_rsqrt14_ss(variance, variance));
}

static void normalise(int width, int n, Scratch *s) {
    for (int t = 0; t < n; t++) {
        const float *x = s->x + t * width;
        __m512 mean, scale = inverse_deviation(x, width, &mean);
        for (int c = 0; c < width; c += 32)
            _mm512_store_si512(s->narrow + (t * width + c) / 2, narrow((load(x + c) - mean) * scale, (load(x + c + 16) - mean) * scale));
    }
}

/* Keep 32 of a token's qkv outputs. Queries and keys are (token, pair); values pair up neighbouring tokens. */
INLINE void keep_qkv(int width, int t, int first, __m512 low, __m512 high, Scratch *s) {
    __m512i both = narrow(low, high);
    if (first < 2 * width) {
        pair *to = first < width ? s->query + first / 2 : s->key + (first - width) / 2;
        return _mm512_store_si512(to + t * width / 2, both);
    }
    pair *to = s->value + t / 2 * width + first - 2 * width;
    __m256i halves[2] = {_mm512_castsi512_si256(both), _mm512_extracti64x4_epi64(both, 1)};
    UNROLL for (int h = 0; h < 2; h++) {
        __m512i wide = _mm512_cvtepu16_epi32(halves[h]);
        if (t % 2) wide = _mm512_or_si512(_mm512_slli_epi32(wide, 16), _mm512_load_si512(to + 16 * h));
        _mm512_store_si512(to + 16 * h, wide);
    }
}

/* A token is a sum of at most six table rows, and so is its first qkv, but for one division by its deviation. */
static int tokenise(const Model *m, int slots, const uint8_t *present, const float *values, const int64_t *cover,
                    const int64_t *months, const float *location, Scratch *s) {
    int n = 0, width = m->width, stride = 4 * width;
    for (int slot = 0; slot < slots; slot++) {
        if (!present[slot]) continue;
        int group = m->slot_group[slot], step = m->slot_step[slot], timed = group != TERRAIN && group != LOCATION;
        const float *row[6];
        __m512 factor[6];
        row[0] = m->offsets + stride * (group == LANDCOVER ? LOCATION + 1 + cover[step] : group);
        row[1] = m->months + stride * months[step];
        row[2] = m->positions + stride * step;
        factor[1] = factor[2] = all(timed);
        for (int i = 0; i < 3; i++) {
            int input = m->first_input[group] + i, used = input < m->first_input[group + 1];
            row[3 + i] = used ? m->inputs + stride * input : row[0];
            factor[3 + i] = all(!used ? 0 : group == LOCATION ? location[i] : values[step * INPUTS + input]);
        }
#define TERMS(c) (load(row[0] + (c)) + factor[1] * load(row[1] + (c)) + factor[2] * load(row[2] + (c)) + \
                  factor[3] * load(row[3] + (c)) + factor[4] * load(row[4] + (c)) + factor[5] * load(row[5] + (c)))
        float *x = s->x + n * width;
        for (int c = 0; c < width; c += 16) _mm512_store_ps(x + c, TERMS(c));
        __m512 mean, scale = inverse_deviation(x, width, &mean);
        const float *bias = m->blocks[0].qkv.bias;
        for (int c = 0; c < 3 * width; c += 32)
            keep_qkv(width, n, c, TERMS(width + c) * scale + load(bias + c), TERMS(width + c + 16) * scale + load(bias + c + 16), s);
        n++;
    }
    return n;
}

/* 2^x, to 1e-4, which is finer than the bfloat16 that it becomes. */
INLINE __m512i power_of_two(__m512 x) {
    __m512 f = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    return (__m512i)_mm512_scalef_ps(((all(0.0781f) * f + all(0.2262f)) * f + all(0.6957f)) * f + all(1), x);
}

/* Sixteen queries lie across a vector, so the softmax needs no sum across lanes. Scores are in powers of two. */
static void attend(int width, int n, Scratch *s) {
    int pairs = width / 2, couples = (n + 1) / 2;
    __m512i rows = _mm512_mullo_epi32(_mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15), _mm512_set1_epi32(pairs));
    for (int head = 0; head < width; head += HEAD)
        for (int first = 0; first < n; first += 16) {
            __m512i query[8];
            UNROLL for (int k = 0; k < 8; k++) query[k] = _mm512_i32gather_epi32(rows, s->query + first * pairs + head / 2 + k, 4);
            for (int t = 0; t < n; t += 8) {
                __m512 score[8] = {0};
                const pair *key = s->key + t * pairs + head / 2;
                UNROLL for (int k = 0; k < 8; k++) UNROLL for (int j = 0; j < 8; j++)
                    score[j] = dot(score[j], query[k], _mm512_set1_epi32(key[j * pairs + k]));
                UNROLL for (int j = 0; j < 8; j++) _mm512_store_ps(s->scores + 16 * (t + j), score[j]);
            }
            _mm512_store_ps(s->scores + 16 * n, all(-1e30f));
            __m512 even = load(s->scores), odd = even, total = all(0);
            for (int j = 0; j < couples; j++) {
                even = _mm512_max_ps(even, load(s->scores + 32 * j));
                odd = _mm512_max_ps(odd, load(s->scores + 32 * j + 16));
            }
            __m512 top = _mm512_max_ps(even, odd), floor = all(-100); /* Lower powers would be slow subnormals. */
            for (int j = 0; j < couples; j++) {
                __m512i low = power_of_two(_mm512_max_ps(load(s->scores + 32 * j) - top, floor));
                __m512i high = power_of_two(_mm512_max_ps(load(s->scores + 32 * j + 16) - top, floor));
                __m512i weight = _mm512_mask_blend_epi16(0xAAAAAAAA, _mm512_srli_epi32(low, 16), high);
                _mm512_store_si512(s->weights + 16 * j, weight);
                total = dot(total, weight, _mm512_set1_epi16(0x3F80));
            }
            float share[16];
            _mm512_storeu_ps(share, _mm512_rcp14_ps(total));
            for (int half = 0; half < 16 && first + half < n; half += 8) {
                __m512 mixed[8] = {0};
                for (int j = 0; j < couples; j++) {
                    __m512i value = _mm512_load_si512(s->value + j * width + head);
                    UNROLL for (int q = 0; q < 8; q++) mixed[q] = dot(mixed[q], value, _mm512_set1_epi32(s->weights[16 * j + half + q]));
                }
                UNROLL for (int q = 0; q < 8; q++)
                    _mm256_store_si256((__m256i *)(s->narrow + (first + half + q) * pairs + head / 2),
                                       (__m256i)_mm512_cvtneps_pbh(mixed[q] * all(share[half + q])));
            }
        }
}

/* The normal distribution function is a parabola on each of 32 pieces from -4 to 4. */
INLINE __m512 gelu(__m512 x, const __m512 *table) {
    __m512 within = _mm512_min_ps(_mm512_max_ps(x, all(-4)), all(3.999f));
    __m512i piece = _mm512_cvttps_epi32(within * all(4) + all(16));
#define COEFFICIENT(i) _mm512_permutex2var_ps(table[2 * i], piece, table[2 * i + 1])
    return x * ((COEFFICIENT(0) * within + COEFFICIENT(1)) * within + COEFFICIENT(2));
}

/* out is the mean token before the last fc2, then the mean input of that layer. */
static void transform(const Model *m, int n, Scratch *s, float *out) {
    int width = m->width, hidden = m->hidden;
    __m512 table[6];
    for (int i = 0; i < 6; i++) table[i] = load(m->gelu + 16 * i);
    for (int number = 0; number < m->depth; number++) {
        const Block *block = m->blocks + number;
        if (number) normalise(width, n, s);
        for (int first = 0; number && first < 3 * width; first += PANEL) {
            panel(m, s->narrow, n, width, block->qkv, first, s->panel);
            for (int t = 0; t < n; t++) UNROLL for (int c = 0; c < PANEL; c += 32)
                keep_qkv(width, t, first + c, load(s->panel + t * PANEL + c), load(s->panel + t * PANEL + c + 16), s);
        }
        attend(width, n, s);
        add_layer(m, s->narrow, n, width, block->proj, s);
        normalise(width, n, s);
        int last = number == m->depth - 1;
        for (int first = 0; first < hidden; first += PANEL) {
            panel(m, s->narrow, n, width, block->fc1, first, s->panel);
            __m512 sum[4] = {0};
            for (int t = 0; t < n; t++) UNROLL for (int c = 0; c < 4; c += 2) {
                __m512 low = gelu(load(s->panel + t * PANEL + 16 * c), table), high = gelu(load(s->panel + t * PANEL + 16 * c + 16), table);
                if (last) sum[c] += low, sum[c + 1] += high;
                else _mm512_store_si512(s->hidden + (t * hidden + first) / 2 + 8 * c, narrow(low, high));
            }
            for (int c = 0; last && c < 4; c++) _mm512_storeu_ps(out + width + first + 16 * c, sum[c] / all(n));
        }
        if (!last) add_layer(m, s->hidden, n, hidden, block->fc2, s);
    }
    for (int c = 0; c < width; c += 16) {
        __m512 sum = all(0);
        for (int t = 0; t < n; t++) sum += load(s->x + t * width + c);
        _mm512_storeu_ps(out + c, sum / all(n));
    }
}

/* Linux gives a process the tile registers only when it asks. */
int request_amx(void) { return syscall(SYS_arch_prctl, 0x1023, 18) == 0; }

static const struct { uint8_t palette, reserved[15]; uint16_t bytes[16]; uint8_t rows[16]; } __attribute__((aligned(64)))
    TILES = {1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};

/* Returns 0 if there was no memory. */
int encode(const Model *m, int64_t pixels, int64_t steps, int64_t slots, const uint8_t *present, const float *values,
           const int64_t *cover, const int64_t *months, const float *location, float *out) {
    size_t width = m->width, bytes = 4 * ROWS * (3 * width + m->hidden / 2 + PANEL + 32);
    float *memory = aligned_alloc(64, bytes);
    if (!memory) return 0;
    memset(memory, 0, bytes);
    Scratch s = {.x = memory};
    s.panel = s.x + ROWS * width;
    s.scores = s.panel + ROWS * PANEL;
    s.weights = (pair *)(s.scores + ROWS * 16);
    s.narrow = s.weights + ROWS * 16;
    s.query = s.narrow + ROWS * width / 2;
    s.key = s.query + ROWS * width / 2;
    s.value = s.key + ROWS * width / 2;
    s.hidden = s.value + ROWS * width / 2;
    if (m->amx) _tile_loadconfig(&TILES);
    for (int64_t p = 0; p < pixels; p++) {
        int n = tokenise(m, slots, present + p * slots, values + p * steps * INPUTS, cover + p * steps, months + p * steps, location + 3 * p, &s);
        transform(m, n, &s, out + p * (width + m->hidden));
    }
    if (m->amx) _tile_release();
    free(memory);
    return 1;
}
