// Matmuls over packed weights: in fp32 over bf16, fp16 or fp32, and by integer_matmul.c's tiles over integer blocks.
//
// A panel holds PANEL outputs: for each input in turn, their weights. In bf16, outputs i and i + LANES share a word,
// so that a shift and a mask widen them. Each output is one chain of FMAs over the inputs in order, in any tile.
#include "program.h"

enum {
  BLOCK_FLOATS = 1 << 17,       // of the rows that pass over the weights together, to stay in L2
  LEAST_BLOCK = 4 * TILE_ROWS,  // enough rows to hide reading the weights again
};

int64_t panel_width(void) { return PANEL; }

INLINE int64_t item_size(int64_t type) { return type == FLOAT32 ? 4 : 2; }

int64_t panel_bytes(int64_t type, int64_t inputs) {
  return is_integer(type) ? block_panel_bytes(type, inputs) : PANEL * inputs * item_size(type);
}

INLINE int64_t place_in_panel(int64_t output, int64_t type) {
  return type == BFLOAT16 ? output % LANES * 2 + output / LANES : output;
}

// The narrowest type that holds `count` fp32 weights exactly.
int64_t narrowest_type(const float *weights, int64_t count) {
  uint32_t bits = 0;
  for (int64_t i = 0; i < count; i++) bits |= to_bits(weights[i]);
  if (!(bits & 0xffff)) return BFLOAT16;
  for (int64_t i = 0; i < count; i++)
    if (from_float16(narrow(weights[i], FLOAT16)) != weights[i]) return FLOAT32;
  return FLOAT16;
}

// Weights [outputs, inputs] of `from_type` -> panels of `type`, which is the same or holds them exactly.
int64_t pack_panels(const void *weights, int64_t from_type, int64_t outputs, int64_t inputs, int64_t output_stride,
                    int64_t input_stride, void *panels, int64_t type, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (outputs * inputs > 1 << 16)
  for (int64_t first = 0; first < outputs; first += PANEL)
    for (int64_t chunk = 0; chunk < inputs; chunk += 128)  // its part of the panel stays in L1
      for (int64_t output = first; output < first + PANEL; output++) {
        int64_t to = (first * inputs + chunk * PANEL) + place_in_panel(output - first, type);
        int64_t from = output * output_stride + chunk * input_stride;
        for (int64_t k = chunk; k < MIN(chunk + 128, inputs); k++, to += PANEL, from += input_stride) {
          if (type == FLOAT32)
            ((float *)panels)[to] = output < outputs ? ((const float *)weights)[from] : 0;
          else if (output >= outputs)
            ((uint16_t *)panels)[to] = 0;
          else if (from_type == FLOAT32)
            ((uint16_t *)panels)[to] = narrow(((const float *)weights)[from], type);
          else
            ((uint16_t *)panels)[to] = ((const uint16_t *)weights)[from];
        }
      }
  return DONE;
}

// The weights of the outputs `ids` [count] -> fp32 [count, inputs].
int64_t unpack_rows(const void *panels, int64_t type, int64_t outputs, int64_t inputs, const int64_t *ids,
                    int64_t count, float *rows, int64_t threads) {
  for (int64_t i = 0; i < count; i++)
    if (ids[i] < 0 || ids[i] >= outputs) return OUT_OF_BOUNDS;
#pragma omp parallel for num_threads(threads) if (count > 32)
  for (int64_t i = 0; i < count; i++) {
    if (is_integer(type)) {
      unpack_block_row(panels, type, inputs, ids[i], rows + i * inputs);
      continue;
    }
    int64_t first = ids[i] / PANEL * PANEL * inputs + place_in_panel(ids[i] % PANEL, type);
    for (int64_t k = 0; k < inputs; k++) rows[i * inputs + k] = widen(panels, first + k * PANEL, type);
  }
  return DONE;
}

// `rows` rows times `panel_count` panels, 1 or 2. x is [inputs / LANES, rows, LANES], and sums is [2, TILE_ROWS, 2].
// For each input it prefetches at `ahead` bytes past the panels' start, which then advances by `pace`.
INLINE void multiply_tile(const int type, const int rows, const int panel_count, const char *const *panels,
                          const float *x, int64_t inputs, int64_t ahead, int64_t pace, floats *sums) {
  floats low[2][TILE_ROWS] = {0}, high[2][TILE_ROWS] = {0};
  const char *weights[2] = {panels[0], panels[1]}, *fetched[2] = {panels[0] + ahead, panels[1] + ahead};
  const int step = PANEL * item_size(type);
  for (int64_t first = 0; first < inputs; first += LANES, x += rows * LANES) {
    const float *input = x, *end = x + MIN(LANES, inputs - first);
    _Pragma("GCC unroll 1") for (; input < end; input++) {
      UNROLL for (int p = 0; p < panel_count; p++) {
        floats a, b;
        UNROLL for (int line = 0; line < step; line += 64) __builtin_prefetch(fetched[p] + line);
        if (type == BFLOAT16) {
          words both = *(const words *)weights[p];
          a = (floats)(both << 16), b = (floats)(both & 0xffff0000u);
        } else if (type == FLOAT16) {
          a = load_float16((const uint16_t *)weights[p]), b = load_float16((const uint16_t *)weights[p] + LANES);
        } else {
          a = ((const floats *)weights[p])[0], b = ((const floats *)weights[p])[1];
        }
        weights[p] += step, fetched[p] += pace;
        UNROLL for (int m = 0; m < rows; m++) {
          floats value = splat(input[m * LANES]);
          low[p][m] = multiply_add(a, value, low[p][m]);
          high[p][m] = multiply_add(b, value, high[p][m]);
        }
      }
    }
  }
  UNROLL for (int p = 0; p < panel_count; p++) {
    UNROLL for (int m = 0; m < rows; m++) {
      sums[(p * TILE_ROWS + m) * 2] = low[p][m];
      sums[(p * TILE_ROWS + m) * 2 + 1] = high[p][m];
    }
  }
}

// One unrolled copy for each type, count of rows and count of panels that fits the registers.
#define TILE(type, rows, count)                                                \
  case (type * 16 + rows) * 2 + count - 1:                                     \
    if (rows * count <= TILE_ROWS)                                             \
      multiply_tile(type, rows, count, panels, x, inputs, ahead, pace, sums);  \
    break;
#define TILES(t)                                                                                   \
  TILE(t, 1, 2) TILE(t, 2, 2) TILE(t, 3, 2) TILE(t, 4, 2) TILE(t, 5, 2) TILE(t, 6, 2)              \
  TILE(t, 1, 1) TILE(t, 2, 1) TILE(t, 3, 1) TILE(t, 4, 1) TILE(t, 5, 1) TILE(t, 6, 1)              \
  TILE(t, 7, 1) TILE(t, 8, 1) TILE(t, 9, 1) TILE(t, 10, 1) TILE(t, 11, 1) TILE(t, 12, 1)

static __attribute__((noinline)) void multiply(int64_t type, int64_t rows, int64_t count, const char *const *panels,
                                               const float *x, int64_t inputs, int64_t ahead, int64_t pace,
                                               floats *sums) {
  switch ((type * 16 + rows) * 2 + count - 1) { TILES(FLOAT32) TILES(BFLOAT16) TILES(FLOAT16) }
}

// A panel of one of the op's matrices: its first output there, and its first column in the op's output.
typedef struct { const Matrix *matrix; int64_t output, column; } Panel;

static Panel find_panel(const Op *op, int64_t index) {
  Panel panel = {op->matrices, index * PANEL, 0};
  while (panel.output >= panel.matrix->outputs) {
    panel.output -= CDIV(panel.matrix->outputs, PANEL) * PANEL;
    panel.column += panel.matrix++->outputs;
  }
  panel.column += panel.output;
  return panel;
}

INLINE floats with_bias(floats sum, Panel panel, int64_t offset, int64_t count) {
  if (panel.matrix->bias) sum += load(panel.matrix->bias + panel.output + offset, count);
  return sum;
}

// The bias, activation, gate and residual of one panel's tile. `up` follows `sums`, and serves a gated op alone.
static void finish(const Worker *worker, const Op *op, Panel panel, Panel up, int64_t first_row, int64_t rows,
                   const floats *sums) {
  for (int64_t m = 0; m < rows; m++)
    for (int64_t half = 0; half < 2; half++) {
      int64_t offset = half * LANES, count = panel.matrix->outputs - panel.output - offset;
      if (count <= 0) break;
      floats y = with_bias(sums[2 * m + half], panel, offset, count);
      if (op->activation) y = activate(y, op->activation);
      if (op->gated) y *= with_bias(sums[2 * (TILE_ROWS + m) + half], up, offset, count);
      if (op->y.size) y += load(address(worker, &op->y, first_row + m, 0) + panel.column + offset, count);
      store(address(worker, &op->out, first_row + m, 0) + panel.column + offset, y, count);
    }
}

// A token's inputs are laid out once for the op's float matrices, and once for its integer ones.
typedef struct { int64_t floats, blocks; } RowSize;

INLINE int64_t padded_inputs(const Op *op) { return CDIV(op->x.size, LANES) * LANES; }

static RowSize row_size(const Op *op) {
  RowSize size = {0, 0};
  for (int64_t i = 0; i < op->matrix_count; i++)
    if (is_integer(op->matrices[i].type))
      size.blocks = CDIV(op->x.size, 32);
    else
      size.floats = padded_inputs(op);
  return size;
}

INLINE int64_t row_floats(RowSize size) { return size.floats + size.blocks * ROUNDED_FLOATS; }

static int64_t block_rows(const Op *op, int64_t rows) {
  int64_t most = MAX(LEAST_BLOCK, BLOCK_FLOATS / row_floats(row_size(op)));
  return MIN(rows, CDIV(CDIV(rows, CDIV(rows, most)), TILE_ROWS) * TILE_ROWS);
}

int64_t matmul_scratch(const Op *op, int64_t rows) {
  return padded_inputs(op) + block_rows(op, rows) * row_floats(row_size(op));
}

// Each thread lays out the rows for itself: that costs less than a barrier and reading another core's cache.
static void lay_out_tile(const Worker *worker, const Op *op, int64_t first_row, int64_t rows, float *tile,
                         Rounded *rounded) {
  int64_t inputs = op->x.size;
  RowSize size = row_size(op);
  for (int64_t m = 0; m < rows; m++) {
    const float *x = address(worker, &op->x, first_row + m, 0);
    if (op->norm.size) normalise_row(&op->norm, 0, x, worker->scratch), x = worker->scratch;
    for (int64_t k = 0; k < size.floats; k += LANES) *(floats *)(tile + k * rows + m * LANES) = load(x + k, inputs - k);
    if (size.blocks) round_activations(x, inputs, rounded + m, rows);
  }
}

INLINE const char *weights_of(Panel panel, int64_t inputs) {
  return panel.matrix->panels + panel.output / PANEL * panel_bytes(panel.matrix->type, inputs);
}

static void multiply_block(const Worker *worker, const Op *op, int64_t first_row, int64_t rows, int64_t begin,
                           int64_t end) {
  int64_t inputs = op->x.size, tiles = CDIV(rows, TILE_ROWS);
  RowSize size = row_size(op);
  float *x = worker->scratch + padded_inputs(op);
  Rounded *rounded = (Rounded *)(x + rows * size.floats);
  for (int64_t tile = 0; tile < tiles; tile++) {
    int64_t top = rows * tile / tiles, bottom = rows * (tile + 1) / tiles;
    lay_out_tile(worker, op, first_row + top, bottom - top, x + top * size.floats, rounded + top * size.blocks);
  }
  // Few rows leave registers for two panels, which keeps more FMAs and more reads in flight.
  int64_t roomy = 2 * rows <= TILE_ROWS && !size.blocks, second_run = (end - begin) / 2;
  for (int64_t index = begin; index < (roomy && !op->gated ? end - second_run : end); index++) {
    Panel panel[2] = {find_panel(op, index), find_panel(op, index)};
    int64_t count = 1;
    if (op->gated)
      panel[count++].matrix++;
    else if (roomy && index - begin < second_run)
      panel[count++] = find_panel(op, end - second_run + index - begin);
    const char *weights[3] = {weights_of(panel[0], inputs), weights_of(panel[1], inputs)};
    int64_t together = roomy && panel[0].matrix->type == panel[1].matrix->type ? count : 1;
    for (int64_t tile = 0; tile < tiles; tile++) {
      int64_t top = rows * tile / tiles, height = rows * (tile + 1) / tiles - top;
      floats sums[4 * TILE_ROWS];
      for (int64_t p = 0; p < count; p += together) {
        int64_t type = panel[p].matrix->type;
        floats *own = sums + 2 * TILE_ROWS * p;
        if (is_integer(type)) {
          multiply_integers(type, height, weights[p], rounded + top * size.blocks, inputs, tile, tiles, own);
          continue;
        }
        // Several tiles read a panel from the cache, and between them they fetch the next.
        int64_t step = PANEL * item_size(type), pace = CDIV(step, tiles);
        int64_t ahead = tiles == 1 ? PREFETCH_BYTES : inputs * step + inputs * step * tile / tiles;
        multiply(type, height, together, weights + p, x + top * size.floats, inputs, ahead, pace, own);
      }
      for (int64_t p = 0; p < (op->gated ? 1 : count); p++)
        finish(worker, op, panel[p], panel[1], first_row + top, height, sums + 2 * TILE_ROWS * p);
    }
  }
}

void run_matmul(const Worker *worker, const Op *op) {
  int64_t panels = 0, block = block_rows(op, worker->rows);
  for (int64_t i = 0; i < (op->gated ? 1 : op->matrix_count); i++) panels += CDIV(op->matrices[i].outputs, PANEL);
  int64_t begin = share_begin(worker, panels), end = share_end(worker, panels);
  for (int64_t row = 0; begin < end && row < worker->rows; row += block)
    multiply_block(worker, op, row, MIN(block, worker->rows - row), begin, end);
}
