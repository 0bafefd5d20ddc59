// Attention of every query to every key, as in an encoder or for one new token. kernels.c includes
// this file. With many queries, it is two products like a linear layer's, in floats or in integers.

typedef struct {
  float *y;  // [row, token, head, dim]
  word padded;
  const float *query, *key, *value;  // Each is [row, head, token, dim], and `dim` fills panels.
  word rows, heads, kv_heads, queries, keys, dim, integers;
  double scale;
} FullAttention;

enum { QUERIES = 8 * TILE, SPAN = 256 };  // A block of scores this large stays near the L1 cache.
// The largest integers, such that neither a score nor the sum over a span overflows 32 bits.
enum { KEY_LIMIT = 4095, WEIGHT_LIMIT = 8191, VALUE_LIMIT = 1023 };

// One head's keys and values in panels, as floats or as pairs of 16-bit integers.
typedef struct {
  char *keys, *values;
  word width;  // The keys, rounded up to whole spans.
  float key_unit, value_unit;
} Panels;

// 2 to the x within 2e-7, for x up to 0. It is never so small that a product with it is denormal.
INLINE floats power_of_two(floats x) {
  x = larger((floats){0} - 64, x);
  floats rounded = x + 12582912.f, r = x - (rounded - 12582912.f);  // Its low bits are an integer.
  floats sum = ((1.3218677e-3f * r + 9.6717072e-3f) * r + 5.5508931e-2f) * r + .24022238f;
  return ((sum * r + .69314686f) * r + 1) * (floats)(((ints)rounded + 127) << 23);
}

// Multiply TILE rows of `x` by one panel. `stride` counts a row's bytes.
INLINE void product(floats sums[][2], const void *x, word stride, word inputs, const char *panel,
                    const int integers) {
  if (!integers) return float_tile(sums, x, inputs, panel, TILE, 32);
  ints total[TILE][2] = {0};
  for (word k = 0; k < inputs / 2; k++, panel += 4 * PANEL) {
    ints left = ((ints *)panel)[0], right = ((ints *)panel)[1];
    UNROLLED for (int r = 0; r < TILE; r++) {
      ints pair = ((const int32_t *)(x + r * stride))[k] + (ints){0};
      ADD_PAIRS(total[r][0], pair, left);
      ADD_PAIRS(total[r][1], pair, right);
    }
  }
  UNROLLED for (int i = 0; i < 2 * TILE; i++)
    sums[i / 2][i % 2] = __builtin_convertvector(total[i / 2][i % 2], floats);
}

// `rounded` has room for the head's keys.
static void lay_out(Panels *to, const FullAttention *op, word kv_head, int16_t *rounded) {
  const word dim = op->dim, count = op->keys * dim;
  const float *key = op->key + kv_head * count, *value = op->value + kv_head * count;
  if (op->integers) to->key_unit = round_row(rounded, key, count, KEY_LIMIT);
  const word words = op->integers ? dim / 2 : dim;  // Either way, keys move as 32-bit words.
  const int32_t *from = op->integers ? (const void *)rounded : key;
  for (word t = 0; t < op->keys; t++)
    for (word d = 0; d < words; d++)
      ((int32_t *)to->keys)[(t - t % PANEL) * words + d * PANEL + t % PANEL] = from[t * words + d];
  if (op->integers) to->value_unit = round_row(rounded, value, count, VALUE_LIMIT);
  for (word t = 0; t < op->keys; t++) {
    // `narrow` interleaves two vectors of weights, four at a time.
    word at = t - t % PANEL + t % LANES / 4 * 8 + t % PANEL / LANES * 4 + t % 4;
    for (word d = 0; d < dim; d += PANEL) {
      int16_t *pairs = (int16_t *)to->values + d * to->width + (at - at % 2) * PANEL + at % 2;
      for (word c = 0; op->integers && c < PANEL; c++) pairs[2 * c] = rounded[t * dim + d + c];
      if (!op->integers)
        memcpy((float *)to->values + d * to->width + t * PANEL, value + t * dim + d, 4 * PANEL);
    }
  }
}

// Attend for `count` queries. The softmax is online, and takes a span of keys at a time.
INLINE void attend_block(const FullAttention *op, const float *query, word count,
                         const Panels *panels, float *y, const int integers) {
  const word dim = op->dim, size = integers ? 2 : 4;
  float q[QUERIES * dim], units[QUERIES], peaks[QUERIES], decays[QUERIES];
  floats scores[QUERIES * SPAN / LANES], sums[QUERIES][dim / LANES], totals[QUERIES], tile[TILE][2];
  memset(q, 0, sizeof q), memset(sums, 0, sizeof sums), memset(totals, 0, sizeof totals);
  if (!integers) memcpy(q, query, 4 * count * dim);
  for (word r = 0; r < count; r++) {
    peaks[r] = -INFINITY, units[r] = op->scale * M_LOG2E * panels->key_unit;
    if (integers) units[r] *= round_row((int16_t *)(q + r * dim), query + r * dim, dim, KEY_LIMIT);
    if (units[r] < 1e-30f) units[r] = 1e-30f;  // Zero times the infinite padding would be NaN.
  }
  for (word start = 0; start < op->keys; start += SPAN) {
    word live = MIN(SPAN, op->keys - start), span = (live + PANEL - 1) / PANEL * PANEL;
    for (word t = 0; t < span; t += PANEL)
      for (word r = 0; r < count; r += TILE) {
        product(tile, q + r * dim, 4 * dim, dim, panels->keys + (start + t) * dim * size, integers);
        UNROLLED for (int i = 0; i < 2 * TILE; i++)
          scores[((r + i / 2) * span + t) / LANES + i % 2] = tile[i / 2][i % 2];
      }
    for (word r = 0; r < count; r++) {
      floats *row = scores + r * span / LANES, highest = peaks[r] + (floats){0}, total = {0};
      for (word t = live; t < span; t++) ((float *)row)[t] = -INFINITY;
      for (word t = 0; t < span / LANES; t += 2)
        highest = larger(highest, larger(row[t], row[t + 1]));
      float peak = peaks[r], unit = units[r];
      for (int lane = 0; lane < LANES; lane++) peak = highest[lane] > peak ? highest[lane] : peak;
      for (word t = 0; t < span / LANES; t += 2) {
        floats left = power_of_two((row[t] - peak) * unit);
        floats right = power_of_two((row[t + 1] - peak) * unit);
        total += left + right;
        if (!integers) row[t] = left, row[t + 1] = right;
        else row[t / 2] = (floats)narrow(left * (float)WEIGHT_LIMIT, right * (float)WEIGHT_LIMIT);
      }
      decays[r] = power_of_two((peaks[r] - peak) * unit + (floats){0})[0];
      peaks[r] = peak, totals[r] = totals[r] * decays[r] + total;
    }
    for (word d = 0; d < dim; d += PANEL)
      for (word r = 0; r < count; r += TILE) {
        const char *panel = panels->values + (d * panels->width + start * PANEL) * size;
        product(tile, scores + r * span / LANES, 4 * span, span, panel, integers);
        for (word i = 0; i < 2 * MIN(TILE, count - r); i++) {
          floats *sum = &sums[r + i / 2][d / LANES + i % 2];
          *sum = *sum * decays[r + i / 2] + tile[i / 2][i % 2];
        }
      }
  }
  for (word r = 0; r < count; r++) {
    float total = 0, unit = integers ? panels->value_unit / WEIGHT_LIMIT : 1;
    for (int lane = 0; lane < LANES; lane++) total += totals[r][lane];
    for (word d = 0; d < dim / LANES; d++)
      ((floats *)(y + r * op->heads * dim))[d] = sums[r][d] * (unit / total);
  }
}

// Attend for one query. This only waits for memory, so it reads the keys and values as they lie.
INLINE void attend_once(const FullAttention *op, word head, const word dim) {
  word own = head / (op->heads / op->kv_heads) * op->keys * dim;
  float scores[KEYS], peak = -INFINITY, total = 0, *y = op->y + head * dim, scale = op->scale;
  memset(y, 0, 4 * dim);
  for (word start = 0; start < op->keys; start += KEYS) {
    word count = MIN(KEYS, op->keys - start);
    const float *key = op->key + own + start * dim, *values[KEYS];
    float before = peak, sum = 0;
    for (word t = 0; t < count; t++, key += dim) {
      values[t] = op->value + own + (start + t) * dim;
      for (word d = 0; d < dim; d += 16)
        __builtin_prefetch(key + d + AHEAD / 4), __builtin_prefetch(values[t] + d);
      scores[t] = dot(op->query + head * dim, key, dim) * scale;
      peak = scores[t] > peak ? scores[t] : peak;
    }
#pragma omp simd reduction(+ : sum)
    for (word t = 0; t < count; t++) sum += scores[t] = exponential(scores[t] - peak);
    total = total * exponential(before - peak) + sum;
    mix(y, exponential(before - peak), scores, values, count, dim);
  }
  for (word d = 0; d < dim; d++) y[d] /= total;
}

static int full_attention(const FullAttention *op, int threads) {
  const word dim = op->dim, width = (op->keys + SPAN - 1) / SPAN * SPAN, bytes = 4 * width * dim;
  const word heads = op->rows * op->heads, blocks = (op->queries + QUERIES - 1) / QUERIES;
  if (op->queries == 1) {
#pragma omp parallel for num_threads(threads) if (heads * op->keys > 512)
    for (word head = 0; head < heads; head++)
      dim == 64 ? attend_once(op, head, 64) : attend_once(op, head, dim);
    return 0;
  }
  char *scratch = aligned_alloc(64, threads * 3 * bytes);
  if (!scratch) return 1;
#pragma omp parallel num_threads(threads)
  {
    char *own = memset(scratch + omp_get_thread_num() * 3 * bytes, 0, 2 * bytes);
    Panels panels = {own, own + bytes, width, 1, 1};
    word laid_out = -1;
#pragma omp for schedule(static)
    for (word task = 0; task < heads * blocks; task++) {
      word head = task / blocks, kv_head = head / (op->heads / op->kv_heads);
      if (kv_head != laid_out) lay_out(&panels, op, laid_out = kv_head, (void *)(own + 2 * bytes));
      word r = task % blocks * QUERIES, count = MIN(QUERIES, op->queries - r);
      const float *query = op->query + (head * op->queries + r) * dim;
      word token = head / op->heads * op->queries + r;
      float *y = op->y + (token * op->heads + head % op->heads) * dim;
      op->integers ? attend_block(op, query, count, &panels, y, 1)
                   : attend_block(op, query, count, &panels, y, 0);
    }
  }
  free(scratch);
  return 0;
}
