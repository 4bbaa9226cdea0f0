// For a machine without Python. Prints the instruction sets, and then the errors of matmuls and attention, by type.
#include <stdio.h>
#include <stdlib.h>

#include "blocks.h"

int64_t pack_panels(const void *, int64_t, int64_t, int64_t, int64_t, int64_t, void *, int64_t, int64_t);
int64_t run_program(const Op *, int64_t, const int64_t *, int64_t, float *const *, int64_t, int64_t, const Batch *,
                    int64_t);

int64_t pack_blocks(const uint8_t *, int64_t, int64_t, int64_t, char *, int64_t, int64_t);
int64_t integer_instruction_set(void);

enum { ROWS = 15, INPUTS = 37, OUTPUTS = 21, HEADS = 3, SIZE = 19, THREADS = 2 };

// Values that every type holds exactly.
static float *random_values(int count) {
  float *x = malloc(count * sizeof(float));
  for (int i = 0; i < count; i++) x[i] = (rand() % 129 - 64) / 64.0f;
  return x;
}

static Operand whole(int value, int heads, int size) { return (Operand){value, heads * size, 0, heads, size, size}; }

static double matmul_error(int type) {
  static float panels[2 * OUTPUTS * INPUTS], out[ROWS * OUTPUTS];
  float *weights = random_values(OUTPUTS * INPUTS), *x = random_values(ROWS * INPUTS);
  pack_panels(weights, FLOAT32, OUTPUTS, INPUTS, INPUTS, 1, panels, type, THREADS);
  Matrix matrix = {(char *)panels, NULL, OUTPUTS, type};
  Op op = {MATMUL, whole(1, 1, OUTPUTS), whole(0, 1, INPUTS), .activation = SILU};
  op.matrices = &matrix, op.matrix_count = 1;
  double squares = 0;
  for (int rows = 1; rows <= ROWS; rows++) {
    if (run_program(&op, 1, NULL, 2, (float *[]){x, out}, 2, rows, NULL, THREADS)) abort();
    for (int i = 0; i < rows * OUTPUTS; i++) {
      double sum = 0;
      for (int k = 0; k < INPUTS; k++) sum += x[i / OUTPUTS * INPUTS + k] * weights[i % OUTPUTS * INPUTS + k];
      squares += pow(out[i] - sum / (1 + exp(-sum)), 2);
    }
  }
  return sqrt(squares);
}

static double attention_error(int type) {
  static float pool[ROWS * 2 * SIZE], out[ROWS * HEADS * SIZE];
  float *q = random_values(ROWS * HEADS * SIZE), *k = random_values(ROWS * SIZE), *v = random_values(ROWS * SIZE);
  int64_t order[ROWS], zero = 0;
  uint8_t visible[ROWS * ROWS];
  for (int i = 0; i < ROWS * ROWS; i++) order[i / ROWS] = i / ROWS, visible[i] = i % ROWS <= i / ROWS;
  Block block = {order, order, &zero, order, visible, ROWS, 1, ROWS, ROWS, 0, {0, 1}, 0, {0, 1}, {0, ROWS, 1}};
  Batch batch = {(char *)pool, &zero, &(Span){0}, &block, type, 1, 1, ROWS, 2 * SIZE, 1, ROWS, 1};
  Op op = {ATTEND, whole(3, HEADS, SIZE), whole(0, HEADS, SIZE), whole(1, 1, SIZE), whole(2, 1, SIZE), .scale = 0.5};
  if (run_program(&op, 1, NULL, 4, (float *[]){q, k, v, out}, 4, ROWS, &batch, THREADS)) abort();
  double squares = 0;
  for (int i = 0; i < ROWS * HEADS * SIZE; i++) {
    double sum = 0, total = 0;
    for (int key = 0; key <= i / (HEADS * SIZE); key++) {
      double score = 0;
      for (int d = 0; d < SIZE; d++) score += q[i / SIZE * SIZE + d] * k[key * SIZE + d];
      total += exp(score / 2), sum += exp(score / 2) * v[key * SIZE + i % SIZE];
    }
    squares += pow(out[i] - sum / total, 2);
  }
  return sqrt(squares);
}

// Relative to the sum of the products' sizes. The inputs are int8 values already, so their rounding is exact.
static double integer_error(int type) {
  enum { WIDE = 256, ROW_BYTES = 8 * 34 };
  static uint8_t stored[OUTPUTS * ROW_BYTES];
  static float panels[OUTPUTS * WIDE], x[ROWS * WIDE], weights[WIDE], out[ROWS * OUTPUTS];
  for (int i = 0; i < OUTPUTS * ROW_BYTES; i++) stored[i] = rand() & (i % 2 ? 0xbf : 0xff);  // every fp16 is finite
  for (int i = 0; i < ROWS * WIDE; i++) x[i] = i % BLOCK ? rand() % 255 - 127 : 127;
  pack_blocks(stored, ROW_BYTES, OUTPUTS, WIDE, (char *)panels, type, THREADS);
  Matrix matrix = {(char *)panels, NULL, OUTPUTS, type};
  Op op = {MATMUL, whole(1, 1, OUTPUTS), whole(0, 1, WIDE), .matrices = &matrix, .matrix_count = 1};
  double squares = 0;
  for (int rows = 1; rows <= ROWS; rows++) {
    if (run_program(&op, 1, NULL, 2, (float *[]){x, out}, 2, rows, NULL, THREADS)) abort();
    for (int i = 0; i < rows * OUTPUTS; i++) {
      unpack_block_row((char *)panels, type, WIDE, i % OUTPUTS, weights);
      double sum = 0, size = 0;
      for (int k = 0; k < WIDE; k++) {
        double product = (double)x[i / OUTPUTS * WIDE + k] * weights[k];
        sum += product, size += fabs(product);
      }
      squares += pow((out[i] - sum) / size, 2);
    }
  }
  return sqrt(squares);
}

int main(void) {
  printf("%d %d\n", INSTRUCTION_SET, (int)integer_instruction_set());
  for (int type = Q8_0; type <= Q6_K; type++) printf("%g\n", integer_error(type));
  for (int type = FLOAT32; type <= FLOAT16; type++) printf("%g %g\n", matmul_error(type), attention_error(type));
}
