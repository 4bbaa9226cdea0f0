// Weights in blocks of 32 integer codes, as GGUF's types hold them, and their layout in a panel.
//
// weight = scale * (code - zero) + minimum. A panel is a run of vectors, in which a lane is an output. A block has:
//   in a K type, for the first of every 8 blocks  2 vectors: each output's fp16 factors of the scales and minimums
//   its scales                                    1 vector: fp16, or in a K type two int8 rows, scales then minimums
//   in Q4_1 and Q5_1, its minimums                1 vector: fp16
//   with 5 or 6 bits, the codes' high bits        2 or 4 vectors
//   8 quads: 4 inputs in each lane                1 vector each, with a nibble for each half of the panel; in 8 bits, 2
// Q6_K has no minimum. Its second int8 row is the scale of the block's last 16 inputs.
#pragma once
#include "program.h"

enum { BLOCK = 32, QUADS = BLOCK / 4, SUPER_BLOCKS = 8, VECTOR_BYTES = 4 * LANES };

#if defined(__AVX512VNNI__) || (defined(__AVXVNNI__) && !defined(__AVX512F__))
#define HAS_VNNI 1
#else
#define HAS_VNNI 0
#endif

// VNNI multiplies unsigned bytes by signed ones. Elsewhere 8-bit codes keep their sign.
enum { ZERO_OF_BYTES = HAS_VNNI ? 128 : 0 };

// `stored` is the bytes of a block in a GGUF file, or in a K type those of 8 blocks.
typedef struct { int bits, zero, has_minimum, is_k, stored; } Format;

INLINE Format format_of(int64_t type) {
  static const Format formats[] = {
      [Q8_0] = {8, ZERO_OF_BYTES, 0, 0, 34}, [Q4_0] = {4, 8, 0, 0, 18},  [Q4_1] = {4, 0, 1, 0, 20},
      [Q5_0] = {5, 16, 0, 0, 22},            [Q5_1] = {5, 0, 1, 0, 24},  [Q4_K] = {4, 0, 1, 1, 144},
      [Q5_K] = {5, 0, 1, 1, 176},            [Q6_K] = {6, 32, 0, 1, 210},
  };
  return formats[type];
}

// The vectors of a panel that come before this block.
INLINE int64_t vectors_before(Format format, int64_t block) {
  int64_t each = 1 + (format.has_minimum && !format.is_k) + 2 * format.bits;
  return block * each + (format.is_k ? 2 * CDIV(block, SUPER_BLOCKS) : 0);
}

// Reads a panel in order. With each vector it prefetches at `fetched`, which then advances by `pace`.
typedef struct { const char *next, *fetched; int64_t pace; } Reader;

INLINE const char *take(Reader *reader) {
  __builtin_prefetch(reader->fetched);
  reader->fetched += reader->pace;
  reader->next += VECTOR_BYTES;
  return reader->next - VECTOR_BYTES;
}

typedef int8_t lane_bytes __attribute__((vector_size(LANES), aligned(1), may_alias));

INLINE floats load_int8(const char *from) {
#if defined(__AVX512F__)
  ints wide = (ints)_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)from));
#elif defined(__AVX2__) && defined(__FMA__)
  ints wide = (ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)from));
#else
  ints wide = __builtin_convertvector(*(const lane_bytes *)from, ints);
#endif
  return __builtin_convertvector(wide, floats);
}

// All of a block but its quads. Each array has the two halves of the panel.
typedef struct {
  const uint16_t *factors;
  floats scale[2], second[2];  // `second` is the minimum, or Q6_K's other scale
  const words *high_bits;
} Header;

INLINE void read_header(Format format, int64_t block, Reader *reader, Header *header) {
  if (format.is_k && block % SUPER_BLOCKS == 0) {
    header->factors = (const uint16_t *)take(reader);
    take(reader);
  }
  const char *scales = take(reader);
  const char *minimums = format.has_minimum && !format.is_k ? take(reader) : scales;
  UNROLL for (int half = 0; half < 2; half++) {
    if (format.is_k) {
      const uint16_t *factors = header->factors + half * LANES;
      header->scale[half] = load_float16(factors) * load_int8(scales + half * LANES);
      header->second[half] = load_float16(factors + PANEL) * load_int8(scales + PANEL + half * LANES);
    } else {
      header->scale[half] = load_float16((const uint16_t *)scales + half * LANES);
      header->second[half] = load_float16((const uint16_t *)minimums + half * LANES);
    }
  }
  header->high_bits = (const words *)reader->next;
  const int high_vectors = format.bits == 8 ? 0 : 2 * (format.bits - 4);
  UNROLL for (int i = 0; i < high_vectors; i++) take(reader);
}

// A quad's codes, a byte each, for the two halves of the panel.
INLINE void read_quad(const int bits, int quad, const Header *header, Reader *reader, words *codes) {
  words first = *(const words *)take(reader);
  if (bits == 8) {
    codes[0] = first;
    codes[1] = *(const words *)take(reader);
    return;
  }
  UNROLL for (int half = 0; half < 2; half++) {
    codes[half] = first >> 4 * half & 0x0f0f0f0f;
    if (bits == 5) codes[half] |= header->high_bits[half] >> quad << 4 & 0x10101010;
    if (bits == 6) codes[half] |= header->high_bits[quad / 4 * 2 + half] >> quad % 4 * 2 << 4 & 0x30303030;
  }
}
