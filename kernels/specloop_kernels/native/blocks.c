// Rounding weights to GGUF's blocks, packing such blocks into panels, and reading them back.
#include "blocks.h"

int64_t block_panel_bytes(int64_t type, int64_t inputs) {
  return vectors_before(format_of(type), CDIV(inputs, BLOCK)) * VECTOR_BYTES;
}

INLINE void write_half(uint8_t *to, float value) {
  uint16_t half = narrow(value, FLOAT16);
  memcpy(to, &half, 2);
}

INLINE uint16_t read_half(const uint8_t *from) { return from[0] | from[1] << 8; }

// The values are those of llama.cpp's reference rounding. A weight that is not finite makes its block's scale NaN.
static void round_block(const float *x, int64_t type, uint8_t *restrict to) {
  uint32_t largest = 0;
  for (int i = 0; i < BLOCK; i++) largest = MAX(largest, to_bits(x[i]) & 0x7fffffff);
  if (!isfinite(from_bits(largest))) {
    memset(to, 0, format_of(type).stored);
    write_half(to, NAN);
    return;
  }
  int first = BLOCK;  // Q4_0 gives the code -8 to the first of the largest weights
  for (int i = 0; i < BLOCK; i++) first = MIN(first, (to_bits(x[i]) & 0x7fffffff) == largest ? i : BLOCK);
  float scale = type == Q8_0 ? from_bits(largest) / 127 : x[first] / -8;
  float inverse = isfinite(1 / scale) ? 1 / scale : 0;
  write_half(to, scale);
  if (type == Q8_0) {
    for (int i = 0; i < BLOCK; i++) {
      float scaled = x[i] * inverse;
      int whole = (int)scaled;
      to[2 + i] = whole + (int)(2 * (scaled - whole));  // halves round away from 0
    }
  } else {
    for (int i = 0; i < BLOCK / 2; i++)
      to[2 + i] = MIN(15, (int)(x[i] * inverse + 8.5f)) | MIN(15, (int)(x[i + BLOCK / 2] * inverse + 8.5f)) << 4;
  }
}

// Contiguous weights [outputs, inputs] of `from_type` -> rows of Q8_0 or Q4_0 blocks. Zeros fill a row's last block.
int64_t round_to_blocks(const void *weights, int64_t from_type, int64_t outputs, int64_t inputs, uint8_t *blocks,
                        int64_t type, int64_t threads) {
  int64_t count = CDIV(inputs, BLOCK), stored = format_of(type).stored;
#pragma omp parallel for num_threads(threads) if (outputs * inputs > 1 << 16)
  for (int64_t output = 0; output < outputs; output++)
    for (int64_t block = 0; block < count; block++) {
      float x[BLOCK] = {0};
      int64_t first = output * inputs + block * BLOCK, size = MIN(BLOCK, inputs - block * BLOCK);
      if (from_type == BFLOAT16 && size == BLOCK)  // the usual case, in a loop that vectorises
        for (int i = 0; i < BLOCK; i++) x[i] = widen(weights, first + i, BFLOAT16);
      else
        for (int i = 0; i < size; i++) x[i] = widen(weights, first + i, from_type);
      round_block(x, type, blocks + (output * count + block) * stored);
    }
  return DONE;
}

// One output's block. In a K type, `halves` are the factors of `small`. Elsewhere they are the scale and the minimum.
typedef struct { uint8_t codes[BLOCK]; uint16_t halves[2]; int8_t small[2]; } Stored;

static void read_plain_block(Format format, const uint8_t *restrict from, Stored *restrict to) {
  to->halves[0] = read_half(from);
  from += 2;
  if (format.has_minimum) {
    to->halves[1] = read_half(from);
    from += 2;
  }
  if (format.bits == 8) {
    for (int i = 0; i < BLOCK; i++) to->codes[i] = from[i] + ZERO_OF_BYTES;
    return;
  }
  const uint8_t *nibbles = format.bits == 5 ? from + 4 : from;
  for (int i = 0; i < BLOCK / 2; i++) {
    to->codes[i] = nibbles[i] & 15;
    to->codes[i + BLOCK / 2] = nibbles[i] >> 4;
  }
  if (format.bits == 5) {
    uint32_t fifth_bits = read_half(from) | (uint32_t)read_half(from + 2) << 16;
    for (int i = 0; i < BLOCK; i++) to->codes[i] |= (fifth_bits >> i & 1) << 4;
  }
}

// Q4_K and Q5_K. `index` is the block's place among the 8 at `from`.
static void read_k_block(Format format, const uint8_t *restrict from, int index, Stored *restrict to) {
  to->halves[0] = read_half(from);
  to->halves[1] = read_half(from + 2) ^ 0x8000;  // the file's minimums are subtracted
  const uint8_t *six_bits = from + 4 + index % 4;  // the last four blocks' top bits lie above the first four's
  for (int i = 0; i < 2; i++)
    to->small[i] = index < 4 ? six_bits[4 * i] & 63 : (six_bits[8] >> 4 * i & 15) | six_bits[4 * i] >> 6 << 4;
  const uint8_t *fifth_bits = from + 16, *nibbles = from + format.stored - 128 + index / 2 * BLOCK;
  for (int i = 0; i < BLOCK; i++) to->codes[i] = nibbles[i] >> index % 2 * 4 & 15;
  if (format.bits == 5)
    for (int i = 0; i < BLOCK; i++) to->codes[i] |= (fifth_bits[i] >> index & 1) << 4;
}

static void read_q6_k_block(const uint8_t *restrict from, int index, Stored *restrict to) {
  const uint8_t *nibbles = from + index / 4 * 64 + index % 2 * BLOCK, *high_bits = from + 128 + index / 4 * BLOCK;
  int place = index % 4;
  for (int i = 0; i < BLOCK; i++)
    to->codes[i] = (nibbles[i] >> place / 2 * 4 & 15) | (high_bits[i] >> 2 * place & 3) << 4;
  memcpy(to->small, from + 192 + 2 * index, 2);
  to->halves[0] = to->halves[1] = read_half(from + 208);
}

static void read_block(Format format, const uint8_t *row, int64_t block, Stored *to) {
  const uint8_t *from = row + (format.is_k ? block / SUPER_BLOCKS : block) * format.stored;
  if (!format.is_k)
    read_plain_block(format, from, to);
  else if (format.bits == 6)
    read_q6_k_block(from, block % SUPER_BLOCKS, to);
  else
    read_k_block(format, from, block % SUPER_BLOCKS, to);
}

// `stored` has the block of each of the panel's outputs.
static void write_block(Format format, int64_t block, const Stored *stored, words *to) {
  int rows_of_halves = format.is_k ? 2 * (block % SUPER_BLOCKS == 0) : 1 + format.has_minimum;
  for (int row = 0; row < rows_of_halves; row++, to++)
    for (int output = 0; output < PANEL; output++) memcpy((char *)to + 2 * output, stored[output].halves + row, 2);
  if (format.is_k) {
    for (int i = 0; i < 2 * PANEL; i++) ((int8_t *)to)[i] = stored[i % PANEL].small[i / PANEL];
    to++;
  }
  words codes[QUADS][2];
  for (int output = 0; output < PANEL; output++)
    for (int quad = 0; quad < QUADS; quad++)
      memcpy((char *)codes[quad] + 4 * output, stored[output].codes + 4 * quad, 4);
  if (format.bits == 8) {
    memcpy(to, codes, sizeof codes);
    return;
  }
  int high = format.bits - 4;
  words *quads = to + 2 * high;
  memset(to, 0, 2 * high * VECTOR_BYTES);
  for (int quad = 0; quad < QUADS; quad++) {
    quads[quad] = (codes[quad][0] & 0x0f0f0f0f) | (codes[quad][1] & 0x0f0f0f0f) << 4;
    for (int half = 0; high && half < 2; half++)
      to[quad * high / 8 * 2 + half] |= (codes[quad][half] >> 4 & 0x03030303) << quad * high % 8;
  }
}

// GGUF's rows of `type`, `row_bytes` apart -> panels.
int64_t pack_blocks(const uint8_t *rows, int64_t row_bytes, int64_t outputs, int64_t inputs, char *panels,
                    int64_t type, int64_t threads) {
  Format format = format_of(type);
#pragma omp parallel for num_threads(threads) if (outputs * inputs > 1 << 16)
  for (int64_t first = 0; first < outputs; first += PANEL) {
    words *panel = (words *)(panels + first / PANEL * block_panel_bytes(type, inputs));
    Stored stored[PANEL] = {0};
    for (int64_t block = 0; block < CDIV(inputs, BLOCK); block++) {
      for (int64_t output = first; output < MIN(first + PANEL, outputs); output++)
        read_block(format, rows + output * row_bytes, block, stored + output - first);
      write_block(format, block, stored, panel + vectors_before(format, block));
    }
  }
  return DONE;
}

void unpack_block_row(const char *panels, int64_t type, int64_t inputs, int64_t output, float *row) {
  Format format = format_of(type);
  const char *panel = panels + output / PANEL * block_panel_bytes(type, inputs);
  Reader reader = {panel, panel, VECTOR_BYTES};
  Header header = {0};
  int half = output % PANEL / LANES, lane = output % LANES;
  for (int64_t block = 0; block < CDIV(inputs, BLOCK); block++) {
    read_header(format, block, &reader, &header);
    uint8_t bytes[BLOCK];
    for (int quad = 0; quad < QUADS; quad++) {
      words codes[2];
      read_quad(format.bits, quad, &header, &reader, codes);
      memcpy(bytes + 4 * quad, (char *)(codes + half) + 4 * lane, 4);
    }
    for (int i = 0; i < MIN(BLOCK, inputs - block * BLOCK); i++) {
      float scale = format.bits == 6 && i >= BLOCK / 2 ? header.second[half][lane] : header.scale[half][lane];
      float weight = scale * (int8_t)(bytes[i] - format.zero);
      row[block * BLOCK + i] = format.has_minimum ? weight + header.second[half][lane] : weight;
    }
  }
}
