// Linear layers, paged attention and elementwise arithmetic in float32, for AVX2 and AVX-512.
//
// `run` executes a list of instructions. An instruction is WORDS 64-bit words: a kernel's number,
// then the fields of that kernel's struct. A row's result never depends on the other rows.
#include <immintrin.h>
#include <math.h>
#include <omp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#ifdef __AVX512BW__
#define LANES 16
#define widen_half(p) ((floats)_mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)(p))))
#define larger(a, b) ((floats)_mm512_max_ps(a, b))
#define narrow(a, b) _mm512_packs_epi32(_mm512_cvtps_epi32(a), _mm512_cvtps_epi32(b))
#define widen_bytes(p) _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)(p)))
#define dot_pairs(a, b) ((ints)_mm512_madd_epi16((__m512i)(a), (__m512i)(b)))
#else
#define LANES 8
#define widen_half(p) ((floats)_mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(p))))
#define larger(a, b) ((floats)_mm256_max_ps(a, b))
#define narrow(a, b) _mm256_packs_epi32(_mm256_cvtps_epi32(a), _mm256_cvtps_epi32(b))
#define widen_bytes(p) _mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i *)(p)))
#define dot_pairs(a, b) ((ints)_mm256_madd_epi16((__m256i)(a), (__m256i)(b)))
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
// Add the products of pairs of 16-bit integers. Given a plain `+=`, the compiler reorders the sums
// and spills them, or copies each one.
#ifdef __AVX512VNNI__
#define ADD_PAIRS(sum, a, b) __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#else
#define ADD_PAIRS(sum, a, b) __asm__("vpaddd %1, %0, %0" : "+v"(sum) : "v"(dot_pairs(a, b)))
#endif
#define VECTOR __attribute__((vector_size(4 * LANES), aligned(2), may_alias))
typedef float floats VECTOR;
typedef int32_t ints VECTOR;
typedef int16_t shorts VECTOR;
typedef int16_t halves __attribute__((vector_size(2 * LANES), may_alias));
typedef int64_t word;

enum { WORDS = 24 };
enum { LINEAR, ATTENTION, FULL_ATTENTION, MEAN, COPY, ADD, MUL, RSQRT, SILU };
enum { PANEL = 2 * LANES };  // The outputs whose weights are stored together.
enum { GROUP = 32 };         // The quantized weights that share a scale.
enum { TILE = 6 };           // The most rows whose sums fit in registers.
enum { AHEAD = 2048 };       // How many bytes ahead to prefetch weights.
// Up to this many rows, each tile unpacks its own integers, which overlaps with reading memory.
#ifdef __AVX512VNNI__
enum { FEW_ROWS = 64 };
#else
enum { FEW_ROWS = 2 * TILE };
#endif
const word panel = PANEL;

// e to the x within 2e-7, in a form that the compiler can vectorize.
INLINE float exponential(float x) {
  float bounded = x < -87.f ? -87.f : x > 88.f ? 88.f : x;
  float n = __builtin_rintf(bounded * 1.44269504f);
  float r = bounded - n * 0.693359375f + n * 2.12194440e-4f, sum = 1 / 5040.f;
  sum = (((sum * r + 1 / 720.f) * r + 1 / 120.f) * r + 1 / 24.f) * r + 1 / 6.f;
  union { int32_t bits; float value; } power = {((int32_t)n + 127) << 23};
  return (((sum * r + .5f) * r + 1) * r + 1) * (x < -87.f ? 0 : power.value);
}

// Linear layers. weights.py describes the layout of `weights` and `scales`.

typedef struct {
  float *y;
  word padded;
  const float *x;
  word rows, inputs, outputs, bits, integers;
  const char *weights;
  const uint16_t *scales;
  const float *bias;
} Linear;

// Load floats of any width. A float8's bits, moved into a float16, give its value over 256.
INLINE floats widen(const char *weights, const int bits) {
  if (bits != 8) return bits == 16 ? widen_half(weights) : *(floats *)weights;
  halves moved = (halves)widen_bytes(weights) << 7 & ~0x4000;
  return widen_half(&moved);
}

INLINE void float_tile(floats sums[][2], const float *x, word inputs, const char *weights,
                       const int rows, const int bits) {
  floats total[TILE][2] = {0};
  for (word k = 0; k < inputs; k++, weights += PANEL * bits / 8) {
    __builtin_prefetch(weights + AHEAD);
    floats left = widen(weights, bits), right = widen(weights + LANES * bits / 8, bits);
    UNROLLED for (int r = 0; r < rows; r++) {
      total[r][0] += x[r * inputs + k] * left;
      total[r][1] += x[r * inputs + k] * right;
    }
  }
  UNROLLED for (int r = 0; r < rows; r++) sums[r][0] = total[r][0], sums[r][1] = total[r][1];
}

// `x` holds pairs of 16-bit integers, which multiply twice as fast as floats.
INLINE void integer_tile(floats sums[][2], const int32_t *x, word inputs, const char *weights,
                         const uint16_t *scales, const int rows, const int bits) {
  memset(sums, 0, rows * sizeof *sums);
  for (word group = 0; group < inputs / GROUP; group++, scales += PANEL) {
    ints total[TILE][2] = {0};
    _Pragma("GCC unroll 1")
    for (int step = 0; step < bits; step++, weights += 4 * PANEL) {
      if (bits < 16) __builtin_prefetch(weights + AHEAD);
      UNROLLED for (int above = 16 - bits; above >= 0; above -= bits, x++) {
        shorts left = ((shorts *)weights)[0] << above >> (16 - bits);
        shorts right = ((shorts *)weights)[1] << above >> (16 - bits);
        UNROLLED for (int r = 0; r < rows; r++) {
          ints pair = x[r * inputs / 2] + (ints){0};
          ADD_PAIRS(total[r][0], pair, left);
          ADD_PAIRS(total[r][1], pair, right);
        }
      }
    }
    UNROLLED for (int side = 0; side < 2; side++) {
      floats scale = widen_half(scales + side * LANES);
      UNROLLED for (int r = 0; r < rows; r++)
        sums[r][side] += __builtin_convertvector(total[r][side], floats) * scale;
    }
  }
}

// Widen a panel's integers to 16 bits. Many rows then share the work of unpacking them.
static void widen_panel(shorts *wide, const Linear *op, word column) {
  const shorts *packed = (const shorts *)(op->weights + column * op->inputs * op->bits / 8);
  for (word step = 0; step < op->inputs * op->bits / GROUP; step++, packed += 2) {
    for (int side = 0; side < 2; side++) __builtin_prefetch((const char *)(packed + side) + AHEAD);
    for (int above = 16 - op->bits; above >= 0; above -= op->bits)
      for (int side = 0; side < 2; side++) *wide++ = packed[side] << above >> (16 - (int)op->bits);
  }
}

// Round a row to integers up to `limit`, and return their unit, which is NaN unless all are finite.
static float round_row(int16_t *rounded, const float *x, word count, float limit) {
  float peak = 1e-30f, poison = 0;
#pragma omp simd reduction(max : peak) reduction(+ : poison)
  for (word k = 0; k < count; k++) peak = fabsf(x[k]) > peak ? fabsf(x[k]) : peak, poison += x[k] * 0;
#pragma omp simd
  for (word k = 0; k < count; k++) rounded[k] = (int32_t)__builtin_rintf(x[k] * (limit / peak));
  return peak / limit + poison;
}

// Compute one panel of `rows` rows. Each case of the switch gets code with constant loop bounds.
static void tile(const Linear *op, const void *x, const float *units, const void *wide, float *y,
                 word column, word rows) {
  floats sums[TILE][2];
  const char *weights = op->weights + column * op->inputs * op->bits / 8;
  const uint16_t *scales = op->scales + column * (op->integers ? op->inputs / GROUP : 1);
  for (word r = 0; r < rows; r++)  // Many rows' outputs outgrow the cache, and may straddle lines.
    for (word c = 0; c <= PANEL; c += 16) __builtin_prefetch(y + r * op->outputs + column + c, 1);
#define CASE(n)                                                                       \
  case n:                                                                             \
    if (op->bits == 32) float_tile(sums, x, op->inputs, weights, n, 32);              \
    else if (op->bits == 16) float_tile(sums, x, op->inputs, weights, n, 16);         \
    else if (!op->integers) float_tile(sums, x, op->inputs, weights, n, 8);           \
    else if (wide) integer_tile(sums, x, op->inputs, wide, scales, n, 16);            \
    else if (op->bits == 8) integer_tile(sums, x, op->inputs, weights, scales, n, 8); \
    else integer_tile(sums, x, op->inputs, weights, scales, n, 4);                    \
    break;
  switch (rows) { CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) }
  for (word r = 0; r < rows; r++) {
    for (int side = 0; op->scales && !op->integers && side < 2; side++)
      sums[r][side] *= widen_half(scales + side * LANES);
    const float *sum = (float *)sums[r], unit = units ? units[r] : 1;
    float *out = y + r * op->outputs + column;
    word c = 0, count = MIN(PANEL, op->outputs - column);
    for (; c + LANES <= count; c += LANES) {
      floats bias = op->bias ? *(floats *)(op->bias + column + c) : (floats){0};
      *(floats *)(out + c) = *(floats *)(sum + c) * unit + bias;
    }
    for (; c < count; c++) out[c] = sum[c] * unit + (op->bias ? op->bias[column + c] : 0);
  }
}

// Round `count` rows of an integer layer's input, from row `first` on, into `x` and `units`.
static void round_rows(const Linear *op, char *x, float *units, word first, word count) {
  for (word r = 0; r < count; r++)
    units[r] = round_row((int16_t *)x + r * op->inputs, op->x + (first + r) * op->inputs,
                         op->inputs, 32767);
}

// Compute one panel of `count` rows, in tiles of nearly equal height.
static void tiles(const Linear *op, const char *x, const float *units, void *wide, word first,
                  word count, word column) {
  if (wide) widen_panel(wide, op, column);
  for (word r = 0, left = (count + TILE - 1) / TILE, height; r < count; r += height, left--) {
    height = (count - r) / left;
    tile(op, x + r * op->inputs * (units ? 2 : 4), units ? units + r : NULL, wide,
         op->y + (first + r) * op->outputs, column, height);
  }
}

static int linear(const Linear *op, word live, int threads) {
  word rows = op->padded ? live : op->rows, panels = (op->outputs + PANEL - 1) / PANEL;
  word row_bytes = op->inputs * (op->integers ? 2 : 4);
  // A block of rows stays in the L2 cache while all panels pass it.
  word block = TILE * (8 + 192 * 1024 / TILE / row_bytes / 2);
  int by_rows = rows > block && rows >= 8 * TILE * threads;  // Or threads divide the panels.
  if (by_rows) {
    word blocks = ((rows - 1) / block / threads + 1) * threads;
    block = ((rows - 1) / blocks / TILE + 1) * TILE;
  }
  word wide_bytes = op->integers && rows > FEW_ROWS ? PANEL * row_bytes : 0;
  word kept = by_rows ? threads * block : rows;  // The rounded rows that exist at once.
  word bytes = threads * wide_bytes + kept * (4 + row_bytes);
  char *scratch = op->integers ? aligned_alloc(64, (bytes | 63) + 1) : NULL;
  if (op->integers && !scratch) return 1;
  char *x = scratch ? scratch + threads * wide_bytes : (char *)op->x;
  float *units = scratch ? (float *)(x + kept * row_bytes) : NULL;
  word share = rows > TILE ? 2 : (panels + 4 * threads - 1) / (4 * threads);
  memset(op->y + rows * op->outputs, 0, (op->rows - rows) * op->outputs * 4);
  if (units && rows == 1) round_rows(op, x, units, 0, 1);
#pragma omp parallel num_threads(threads) if (rows * op->inputs * op->outputs > 1 << 15)
  {
    word thread = omp_get_thread_num();
    void *wide = wide_bytes ? scratch + thread * wide_bytes : NULL;
    if (by_rows) {  // torch divides rows in the same way, so they stay in their core's cache.
#pragma omp for schedule(static) nowait
      for (word first = 0; first < rows; first += block) {
        word count = MIN(block, rows - first), at = units ? thread * block : first;
        if (units) round_rows(op, x + at * row_bytes, units + at, first, count);
        for (word p = 0; p < panels; p++)
          tiles(op, x + at * row_bytes, units ? units + at : NULL, wide, first, count, p * PANEL);
      }
    } else {
      if (units && rows > 1) {
#pragma omp for
        for (word r = 0; r < rows; r++) round_rows(op, x + r * row_bytes, units + r, r, 1);
      }
#pragma omp for collapse(2) schedule(dynamic, share) nowait
      for (word first = 0; first < rows; first += block)
        for (word p = 0; p < panels; p++)
          tiles(op, x + first * row_bytes, units ? units + first : NULL, wide, first,
                MIN(block, rows - first), p * PANEL);
    }
  }
  free(scratch);
  return 0;
}

// Attention for one new token in each row, whose key and value it also stores.

typedef struct {
  float *y;
  word padded;
  const float *query, *key, *value;  // Each is [row, head, dim].
  float **pools;                     // The addresses of the keys and values: [slot, head, dim].
  const int32_t *pages, *lengths;    // [row, width] and [row]. A length counts the new token.
  word rows, width, page, heads, kv_heads, key_dim, value_dim, window;
  const float *sinks;
  double scale, softcap;
} Attention;

enum { KEYS = 32 };  // The keys whose scores are computed together.

INLINE float dot(const float *a, const float *b, word count) {
  floats sums = {0};
  word i = 0;
  for (; i + LANES <= count; i += LANES) sums += *(floats *)(a + i) * *(floats *)(b + i);
  __m128_u *parts = (__m128_u *)&sums, four = parts[0];
  for (int part = 1; part < LANES / 4; part++) four += parts[part];
  four += _mm_movehl_ps(four, four);
  float sum = four[0] + four[1];
  for (; i < count; i++) sum += a[i] * b[i];
  return sum;
}

// Add the values, each times its weight, to `y` times `decay`.
INLINE void mix(float *y, float decay, const float *weights, const float **values, word count,
                word dim) {
  word d = 0;
  for (; d + 4 * LANES <= dim; d += 4 * LANES) {
    floats sums[4];
    UNROLLED for (int v = 0; v < 4; v++) sums[v] = ((floats *)(y + d))[v] * decay;
    for (word t = 0; t < count; t++)
      UNROLLED for (int v = 0; v < 4; v++) sums[v] += weights[t] * ((floats *)(values[t] + d))[v];
    UNROLLED for (int v = 0; v < 4; v++) ((floats *)(y + d))[v] = sums[v];
  }
  for (word i = d; i < dim; i++) y[i] *= decay;
  for (word t = 0; d < dim && t < count; t++)
    for (word i = d; i < dim; i++) y[i] += weights[t] * values[t][i];
}

// Attend with the heads that share one KV head. The softmax is online, as in FlashAttention.
INLINE void attend(const Attention *op, word row, word kv_head, const word key_dim,
                   const word value_dim) {
  word group = op->heads / op->kv_heads, first = row * op->heads + kv_head * group;
  word length = op->lengths[row], own = row * op->kv_heads + kv_head;
  int shift = __builtin_ctzll(op->page);
  const int32_t *pages = op->pages + row * op->width;
#define SLOT(t) ((((word)pages[(t) >> shift] << shift) + ((t) & (op->page - 1))) * op->kv_heads + kv_head)
  memcpy(op->pools[0] + SLOT(length - 1) * key_dim, op->key + own * key_dim, 4 * key_dim);
  memcpy(op->pools[1] + SLOT(length - 1) * value_dim, op->value + own * value_dim, 4 * value_dim);
  float peaks[group], totals[group], scores[KEYS], scale = op->scale, softcap = op->softcap;
  for (word h = 0; h < group; h++) {
    peaks[h] = op->sinks ? op->sinks[kv_head * group + h] : -INFINITY;
    totals[h] = op->sinks != NULL;
  }
  for (word start = op->window && length > op->window ? length - op->window : 0; start < length;
       start += KEYS) {
    word count = MIN(KEYS, length - start);
    const float *keys[KEYS], *values[KEYS];
    for (word t = 0; t < count; t++) {
      keys[t] = op->pools[0] + SLOT(start + t) * key_dim;
      values[t] = op->pools[1] + SLOT(start + t) * value_dim;
      for (word d = 0; d < key_dim; d += 16) __builtin_prefetch(keys[t] + d);
    }
    for (word h = 0; h < group; h++) {
      float peak = peaks[h], total = 0;
      for (word t = 0; t < count; t++) {
        for (word d = 0; h == 0 && d < value_dim; d += 16) __builtin_prefetch(values[t] + d);
        scores[t] = dot(op->query + (first + h) * key_dim, keys[t], key_dim) * scale;
        if (softcap) scores[t] = tanhf(scores[t] / softcap) * softcap;
        peak = scores[t] > peak ? scores[t] : peak;
      }
#pragma omp simd reduction(+ : total)
      for (word t = 0; t < count; t++) total += scores[t] = exponential(scores[t] - peak);
      float decay = exponential(peaks[h] - peak);
      peaks[h] = peak, totals[h] = totals[h] * decay + total;
      mix(op->y + (first + h) * value_dim, decay, scores, values, count, value_dim);
    }
  }
  for (word h = 0; h < group; h++)
    for (word d = 0; d < value_dim; d++) op->y[(first + h) * value_dim + d] /= totals[h];
}

static void attention(const Attention *op, word live, int threads) {
  word rows = op->padded ? live : op->rows;
  memset(op->y, 0, op->rows * op->heads * op->value_dim * 4);
#pragma omp parallel for num_threads(threads) schedule(dynamic)
  for (word task = 0; task < rows * op->kv_heads; task++) {
    word row = task / op->kv_heads, kv_head = task % op->kv_heads;
    if (op->key_dim == 64 && op->value_dim == 64) attend(op, row, kv_head, 64, 64);
    else attend(op, row, kv_head, op->key_dim, op->value_dim);
  }
}

#include "full_attention.c"

// Arithmetic on strided tensors of four dimensions. MEAN reduces the last one.

typedef struct {
  float *y;
  const float *a, *b;
  word shape[4], y_stride[4], a_stride[4], b_stride[4];
} Elementwise;

INLINE void line(word kernel, float *y, word ys, const float *a, word as, const float *b, word bs,
                 word count) {
#define EACH(value) _Pragma("omp simd") for (word i = 0; i < count; i++) y[i * ys] = (value); break
  float sum = 0;
  switch (kernel) {
    case COPY: EACH(a[i * as]);
    case ADD: EACH(a[i * as] + b[i * bs]);
    case MUL: EACH(a[i * as] * b[i * bs]);
    case RSQRT: EACH(1 / __builtin_sqrtf(a[i * as]));
    case SILU: EACH(a[i * as] / (1 + exponential(-a[i * as])));
    case MEAN:
#pragma omp simd reduction(+ : sum)
      for (word i = 0; i < count; i++) sum += a[i * as];
      *y = sum / count;
  }
}

static void elementwise(word kernel, const Elementwise *op) {
  const word *n = op->shape, *ys = op->y_stride, *as = op->a_stride, *bs = op->b_stride;
  for (word i = 0; i < n[0]; i++)
    for (word j = 0; j < n[1]; j++)
      for (word k = 0; k < n[2]; k++) {
        float *y = op->y + i * ys[0] + j * ys[1] + k * ys[2];
        const float *a = op->a + i * as[0] + j * as[1] + k * as[2];
        const float *b = op->b + i * bs[0] + j * bs[1] + k * bs[2];
        if (ys[3] == 1 && as[3] == 1 && bs[3] == 1) line(kernel, y, 1, a, 1, b, 1, n[3]);
        else if (ys[3] == 1 && as[3] == 1 && bs[3] == 0) line(kernel, y, 1, a, 1, b, 0, n[3]);
        else line(kernel, y, ys[3], a, as[3], b, bs[3], n[3]);
      }
}

// Return nonzero if memory ran out. An instruction that is `padded` computes only `live` rows.
int run(const word *instruction, word count, word live, int threads) {
  for (; count--; instruction += WORDS) {
    const void *op = instruction + 1;
    if (*instruction == ATTENTION) attention(op, live, threads);
    else if (*instruction >= MEAN) elementwise(*instruction, op);
    else if (*instruction == LINEAR ? linear(op, live, threads) : full_attention(op, threads))
      return 1;
  }
  return 0;
}
