// A tile of the matmul over integer blocks, with each token's activations rounded to int8 in the same blocks.
//
// A lane is an output, so nothing is summed across lanes. A block's integer sum is exact in any order, and the blocks
// are added in rising order in every tile. So a token's values do not depend on what shares its pass.
#include "blocks.h"

_Static_assert(sizeof(Rounded) == ROUNDED_FLOATS * sizeof(float), "the scratch is sized in floats");

#if HAS_VNNI
enum { INTEGER_SET = 1 };
#elif defined(__AVX512BW__) || (defined(__AVX2__) && defined(__FMA__) && !defined(__AVX512F__))
#define HAS_PAIRS 1
enum { INTEGER_SET = 2 };
#elif defined(__ARM_FEATURE_DOTPROD)
enum { INTEGER_SET = 3 };
#else
enum { INTEGER_SET = 0 };
#endif

int64_t integer_instruction_set(void) { return INTEGER_SET; }

// Each block of one token's `x` [inputs] -> every `stride`th of `to`. A block with NaN or an infinity has a NaN scale.
void round_activations(const float *x, int64_t inputs, Rounded *to, int64_t stride) {
  for (int64_t first = 0; first < inputs; first += BLOCK, to += stride) {
    float values[BLOCK];
    UNROLL for (int i = 0; i < BLOCK; i += LANES) *(floats *)(values + i) = load(x + first + i, inputs - first - i);
    uint32_t largest_bits = 0;
    for (int i = 0; i < BLOCK; i++) largest_bits = MAX(largest_bits, to_bits(values[i]) & 0x7fffffff);
    float largest = from_bits(largest_bits), inverse = largest > 0x1p-100f ? 127 / largest : 0;
    int32_t codes[BLOCK], sums[2] = {0};
    // The addition rounds to nearest even, and leaves the integer in the low bits.
    for (int i = 0; i < BLOCK; i++) codes[i] = (int8_t)to_bits(values[i] * inverse + 0x1.8p23f);
    for (int i = 0; i < BLOCK; i++) ((int8_t *)to->quads)[i] = codes[i];
    for (int half = 0; half < 2; half++)
      for (int i = 0; i < BLOCK / 2; i++) sums[half] += codes[half * BLOCK / 2 + i];
    int32_t sum = sums[0] + sums[1];
    to->scale = isfinite(largest) ? largest / 127 : NAN;
    to->sum = to->scale * sum;
    to->starts[0] = 0;
    to->starts[1] = -8 * sum;
    to->starts[2] = -16 * sum;
    to->starts[3] = -ZERO_OF_BYTES * sum;
    to->starts[4] = -32 * sums[0];
    to->starts[5] = -32 * sums[1];
  }
}

// Which of `Rounded.starts` takes a format's zero back out of its sums.
INLINE int start_of(Format format) {
  if (format.has_minimum) return 0;
  return format.bits == 8 ? 3 : format.bits == 6 ? 4 : format.bits - 3;
}

#ifdef HAS_PAIRS
typedef int8_t bytes __attribute__((vector_size(4 * LANES)));
typedef int16_t shorts __attribute__((vector_size(4 * LANES)));
#ifdef __AVX512BW__
INLINE shorts pair_sums(bytes a, bytes b) { return (shorts)_mm512_maddubs_epi16((__m512i)a, (__m512i)b); }
INLINE ints widen_pairs(shorts x) { return (ints)_mm512_madd_epi16((__m512i)x, _mm512_set1_epi16(1)); }
INLINE bytes with_sign_of(bytes x, bytes of) { return (x ^ (of < 0)) - (of < 0); }
#else
INLINE shorts pair_sums(bytes a, bytes b) { return (shorts)_mm256_maddubs_epi16((__m256i)a, (__m256i)b); }
INLINE ints widen_pairs(shorts x) { return (ints)_mm256_madd_epi16((__m256i)x, _mm256_set1_epi16(1)); }
INLINE bytes with_sign_of(bytes x, bytes of) { return (bytes)_mm256_sign_epi8((__m256i)x, (__m256i)of); }
#endif
// A block's products of 4-bit codes fit 16 bits, so they are widened once, at its end.
INLINE int sums_in_shorts(const int bits) { return bits == 4; }
#else
INLINE int sums_in_shorts(const int bits) { return 0; }
#endif

// `sum` plus each lane's four codes times the four activations in `quad`.
INLINE ints add_quad(const int bits, ints sum, words codes, int32_t quad) {
  ints x = quad + (ints){0};
#if HAS_VNNI
  // With the intrinsic, GCC copies the accumulator around every use.
#if defined(__AVX512VNNI__)
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(x));
#else
  __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(codes), "x"(x));
#endif
  return sum;
#elif defined(HAS_PAIRS)
  bytes w = (bytes)codes;
  if (bits == 4) return (ints)((shorts)sum + pair_sums(w, (bytes)x));
  if (bits < 8) return sum + widen_pairs(pair_sums(w, (bytes)x));
  return sum + widen_pairs(pair_sums(with_sign_of(w, w), with_sign_of((bytes)x, w)));  // or a pair could saturate
#elif defined(__ARM_FEATURE_DOTPROD)
  return vdotq_s32(sum, (int8x16_t)codes, (int8x16_t)x);
#else
  UNROLL for (int shift = 0; shift < 32; shift += 8)
    sum += ((ints)(codes << shift) >> 24) * ((ints)((words)x << shift) >> 24);
  return sum;
#endif
}

INLINE ints first_sum(const int bits, int32_t start) { return (sums_in_shorts(bits) ? 0 : start) + (ints){0}; }

INLINE floats last_sum(const int bits, ints sum, int32_t start) {
#ifdef HAS_PAIRS
  if (sums_in_shorts(bits)) sum = widen_pairs((shorts)sum) + start;
#endif
  return __builtin_convertvector(sum, floats);
}

// x is [blocks, rows], and sums is [rows, 2].
INLINE void multiply_tile(const int bits, const int rows, Format format, Reader reader, const Rounded *x,
                          int64_t blocks, floats *restrict sums) {
  const int groups = bits == 6 ? 2 : 1, start = start_of(format);
  format.bits = bits;  // a constant from here on
  Header header = {0};
  UNROLL for (int i = 0; i < 2 * rows; i++) sums[i] = (floats){0};
  for (int64_t block = 0; block < blocks; block++, x += rows) {
    read_header(format, block, &reader, &header);
    _Pragma("GCC unroll 1") for (int group = 0; group < groups; group++) {
      ints low[TILE_ROWS], high[TILE_ROWS];
      UNROLL for (int m = 0; m < rows; m++) low[m] = high[m] = first_sum(bits, x[m].starts[start + group]);
      _Pragma("GCC unroll 1") for (int quad = group * QUADS / 2; quad < (group + 1) * QUADS / groups; quad++) {
        words codes[2];
        read_quad(bits, quad, &header, &reader, codes);
        UNROLL for (int m = 0; m < rows; m++) {
          low[m] = add_quad(bits, low[m], codes[0], x[m].quads[quad]);
          high[m] = add_quad(bits, high[m], codes[1], x[m].quads[quad]);
        }
      }
      floats low_scale = group ? header.second[0] : header.scale[0];
      floats high_scale = group ? header.second[1] : header.scale[1];
      UNROLL for (int m = 0; m < rows; m++) {
        int32_t first = x[m].starts[start + group];
        sums[2 * m] = multiply_add(last_sum(bits, low[m], first), low_scale * x[m].scale, sums[2 * m]);
        sums[2 * m + 1] = multiply_add(last_sum(bits, high[m], first), high_scale * x[m].scale, sums[2 * m + 1]);
      }
    }
    if (bits < 6 && format.has_minimum) {
      UNROLL for (int m = 0; m < rows; m++) {
        sums[2 * m] = multiply_add(header.second[0], splat(x[m].sum), sums[2 * m]);
        sums[2 * m + 1] = multiply_add(header.second[1], splat(x[m].sum), sums[2 * m + 1]);
      }
    }
  }
}

// One unrolled copy for each width of code and count of rows.
#define TILE(bits, rows)                                                                  \
  case bits * 16 + rows:                                                                  \
    if (rows <= TILE_ROWS) multiply_tile(bits, rows, format, reader, x, blocks, sums);    \
    break;
#define TILES(b)                                                                    \
  TILE(b, 1) TILE(b, 2) TILE(b, 3) TILE(b, 4) TILE(b, 5) TILE(b, 6) TILE(b, 7)      \
  TILE(b, 8) TILE(b, 9) TILE(b, 10) TILE(b, 11) TILE(b, 12)

// `rows` rows times one panel. This is tile `tile` of `tiles`, which between them prefetch the next panel.
void multiply_integers(int64_t type, int64_t rows, const char *panel, const Rounded *x, int64_t inputs, int64_t tile,
                       int64_t tiles, floats *restrict sums) {
  Format format = format_of(type);
  int64_t blocks = CDIV(inputs, BLOCK), size = vectors_before(format, blocks) * VECTOR_BYTES;
  int64_t ahead = tiles == 1 ? PREFETCH_BYTES : size + size * tile / tiles;
  Reader reader = {panel, panel + ahead, CDIV(VECTOR_BYTES, tiles)};
  switch (format.bits * 16 + rows) { TILES(4) TILES(5) TILES(6) TILES(8) }
}
