// Turns entries of the KV pool into fp32 vectors, along their channels or across the entries.
#pragma once
#include "vectors.h"

typedef uint16_t lane_halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));

INLINE int64_t bytes_of(int64_t type) { return type == FLOAT32 ? 4 : 2; }

// The first `count` elements of an array of `type`; the other lanes are 0.
INLINE floats load_widened(const char *from, int64_t count, const int64_t type) {
  if (count < LANES) {
    floats x = {0};
    for (int i = 0; i < count; i++) x[i] = widen(from, i, type);
    return x;
  }
  if (type == FLOAT32) return *(const floats *)from;
  if (type == FLOAT16) return load_float16((const uint16_t *)from);
#if defined(__AVX512F__)
  words wide = (words)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)from));
#elif defined(__AVX2__) && defined(__FMA__)
  words wide = (words)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)from));
#else
  words wide = __builtin_convertvector(*(const lane_halves *)from, words);
#endif
  return (floats)(wide << 16);
}

// Interleaves the lower or the upper two of every four lanes.
#if defined(__AVX512F__)
INLINE floats zip_low(floats a, floats b) { return _mm512_unpacklo_ps(a, b); }
INLINE floats zip_high(floats a, floats b) { return _mm512_unpackhi_ps(a, b); }
#elif defined(__AVX2__) && defined(__FMA__)
INLINE floats zip_low(floats a, floats b) { return _mm256_unpacklo_ps(a, b); }
INLINE floats zip_high(floats a, floats b) { return _mm256_unpackhi_ps(a, b); }
#else
INLINE floats zip_low(floats a, floats b) { return (floats){a[0], b[0], a[1], b[1]}; }
INLINE floats zip_high(floats a, floats b) { return (floats){a[2], b[2], a[3], b[3]}; }
#endif

// Transposes LANES vectors: first each square of 4 by 4, and then the squares themselves.
INLINE void transpose(floats *x) {
  UNROLL for (int i = 0; i < LANES; i += 4) {
    floats a = zip_low(x[i], x[i + 2]), b = zip_low(x[i + 1], x[i + 3]);
    floats c = zip_high(x[i], x[i + 2]), d = zip_high(x[i + 1], x[i + 3]);
    x[i] = zip_low(a, b);
    x[i + 1] = zip_high(a, b);
    x[i + 2] = zip_low(c, d);
    x[i + 3] = zip_high(c, d);
  }
#if defined(__AVX512F__)
  enum { EVEN = 0x88, ODD = 0xdd };
  UNROLL for (int i = 0; i < 4; i++) {
    floats a = _mm512_shuffle_f32x4(x[i], x[i + 4], EVEN), b = _mm512_shuffle_f32x4(x[i + 8], x[i + 12], EVEN);
    floats c = _mm512_shuffle_f32x4(x[i], x[i + 4], ODD), d = _mm512_shuffle_f32x4(x[i + 8], x[i + 12], ODD);
    x[i] = _mm512_shuffle_f32x4(a, b, EVEN);
    x[i + 4] = _mm512_shuffle_f32x4(c, d, EVEN);
    x[i + 8] = _mm512_shuffle_f32x4(a, b, ODD);
    x[i + 12] = _mm512_shuffle_f32x4(c, d, ODD);
  }
#elif defined(__AVX2__) && defined(__FMA__)
  enum { LOWER = 0x20, UPPER = 0x31 };
  UNROLL for (int i = 0; i < 4; i++) {
    floats a = x[i], b = x[i + 4];
    x[i] = _mm256_permute2f128_ps(a, b, LOWER);
    x[i + 4] = _mm256_permute2f128_ps(a, b, UPPER);
  }
#endif
}
