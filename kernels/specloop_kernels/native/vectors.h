// Vectors of the machine's own width, and the conversions and functions that every kernel shares.
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#include <immintrin.h>
enum { INSTRUCTION_SET = 1, LANES = 16, REGISTERS = 32 };
#elif defined(__AVX2__) && defined(__FMA__)
#include <immintrin.h>
enum { INSTRUCTION_SET = 2, LANES = 8, REGISTERS = 16 };
#elif defined(__aarch64__)
#include <arm_neon.h>
enum { INSTRUCTION_SET = 3, LANES = 4, REGISTERS = 32 };
#else
enum { INSTRUCTION_SET = 0, LANES = 4, REGISTERS = 16 };
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CDIV(a, b) (((a) + (b) - 1) / (b))

// Unaligned, and free to alias any memory.
typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

enum { FLOAT32, BFLOAT16, FLOAT16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q4_K, Q5_K, Q6_K };

INLINE int is_integer(int64_t type) { return type >= Q8_0; }

INLINE floats splat(float x) { return x - (floats){0}; }

// `mask` is a comparison's result: all ones or all zeros in each lane.
INLINE floats where(ints mask, floats a, floats b) { return (floats)((mask & (ints)a) | (~mask & (ints)b)); }

INLINE floats multiply_add(floats a, floats b, floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__) && defined(__FMA__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// The first `count` lanes; the rest are 0.
INLINE floats load(const float *from, int64_t count) {
  if (count >= LANES) return *(const floats *)from;
  floats x = {0};
  for (int i = 0; i < count; i++) x[i] = from[i];
  return x;
}

INLINE void store(float *to, floats x, int64_t count) {
  if (count >= LANES)
    *(floats *)to = x;
  else
    for (int i = 0; i < count; i++) to[i] = x[i];
}

INLINE float sum_lanes(floats x) {
  UNROLL for (int half = LANES / 2; half; half /= 2) {
    UNROLL for (int i = 0; i < half; i++) x[i] += x[i + half];
  }
  return x[0];
}

// Within 2 ulp. Exactly 0 below -87, infinite above 88, and NaN for NaN.
INLINE floats exponential(floats x) {
  floats shifted = multiply_add(x, splat(1.44269504f), splat(0x1.8p23f));  // its low bits are round(x / ln 2)
  floats n = shifted - 0x1.8p23f;
  floats r = multiply_add(n, splat(-1.42860677e-6f), multiply_add(n, splat(-0.693145752f), x));  // ln 2, in two parts
  floats series = splat(1.0f / 5040);
  const float taylor[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
  UNROLL for (int i = 0; i < 7; i++) series = multiply_add(series, r, splat(taylor[i]));
  floats result = series * (floats)(((words)shifted + 127) << 23);
  return where(x < -87.0f, splat(0), where(x > 88.0f, splat(INFINITY), result));
}

INLINE floats hyperbolic_tangent(floats x) {
  floats square = x * x, series = splat(62.0f / 2835);  // near 0 the exponential form cancels
  const float taylor[] = {-17.0f / 315, 2.0f / 15, -1.0f / 3, 1};
  UNROLL for (int i = 0; i < 4; i++) series = multiply_add(series, square, splat(taylor[i]));
  return where(square < 0.0625f, x * series, 1 - 2 / (exponential(x + x) + 1));
}

INLINE float from_bits(uint32_t bits) {
  float x;
  memcpy(&x, &bits, 4);
  return x;
}

INLINE uint32_t to_bits(float x) {
  uint32_t bits;
  memcpy(&bits, &x, 4);
  return bits;
}

INLINE float from_float16(uint16_t half) {
  uint32_t rest = (uint32_t)(half & 0x7fff) << 13;
  uint32_t size = rest >= 0x1f << 23 ? rest | 0xffu << 23 : to_bits(from_bits(rest) * 0x1p112f);
  return from_bits(size | (uint32_t)(half >> 15) << 31);
}

INLINE floats load_float16(const uint16_t *from) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)from));
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
  return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)from));
#elif defined(__aarch64__)
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
#else
  floats x;
  for (int i = 0; i < LANES; i++) x[i] = from_float16(from[i]);
  return x;
#endif
}

// Element `index` of an array of `type`.
INLINE float widen(const void *array, int64_t index, int64_t type) {
  if (type == FLOAT32) return ((const float *)array)[index];
  uint16_t half = ((const uint16_t *)array)[index];
  return type == BFLOAT16 ? from_bits((uint32_t)half << 16) : from_float16(half);
}

// Rounds to nearest even.
INLINE uint16_t narrow(float x, int64_t type) {
  uint32_t bits = to_bits(x), sign = bits >> 16 & 0x8000;
  if (type == BFLOAT16) return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  if (x != x) return 0x7e00;
  if (fabsf(x) >= 65520) return sign | 0x7c00;
  if (fabsf(x) < 0x1p-14f) return sign | (to_bits(fabsf(x) + 0.5f) - to_bits(0.5f));  // the addition rounds it
  bits = (bits & 0x7fffffff) - (112 << 23);
  return sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13;
}
