// The ops that take one head of one row at a time: norms, activations, rotations and concatenation.
#include "program.h"

void normalise_row(const Norm *norm, int64_t head, const float *x, float *out) {
  int64_t size = norm->size;
  floats sum = {0}, squares = {0};
  if (norm->centred)
    for (int64_t i = 0; i < size; i += LANES) sum += load(x + i, size - i);
  float mean = sum_lanes(sum) / size;
  if (norm->centred) {
    for (int64_t i = 0; i < size; i += LANES) store(out + i, load(x + i, size - i) - mean, size - i);
    x = out;
  }
  for (int64_t i = 0; i < size; i += LANES) {
    floats centred = load(x + i, size - i);
    squares = multiply_add(centred, centred, squares);
  }
  float scale = 1 / sqrtf(sum_lanes(squares) / size + (float)norm->eps);
  for (int64_t i = 0; i < size; i += LANES) {
    floats y = load(x + i, size - i) * scale;
    if (norm->weight) y *= load(norm->weight + head * norm->stride + i, size - i);
    if (norm->bias) y += load(norm->bias + head * norm->stride + i, size - i);
    store(out + i, y, size - i);
  }
}

floats activate(floats x, int64_t activation) {
  switch (activation) {
    case SILU:
      return x / (1 + exponential(-x));
    case GELU:
      for (int i = 0; i < LANES; i++) x[i] *= 0.5f * (1 + erff(x[i] * 0.707106781f));
      return x;
    case GELU_TANH:  // (1 + tanh u) / 2 is the logistic function of 2u
      return x / (1 + exponential(-1.59576912f * (x + 0.044715f * x * x * x)));
    case RELU:
      return where(x < 0, splat(0), x);
    case TANH:
      return hyperbolic_tangent(x);
    default:
      return x;
  }
}

// Whether each vector of `pairs` names adjacent channels, as it does when a head's halves are rotated.
static int is_in_runs(const int32_t *pairs, int64_t size) {
  int in_runs = size % LANES == 0;
  for (int64_t i = 0; in_runs && i < 2 * size; i += LANES)
    for (int lane = 0; lane < LANES; lane++) in_runs &= pairs[i + lane] == pairs[i] + lane;
  return in_runs;
}

static void rotate_row(const int32_t *pairs, int in_runs, const float *turns, const float *x, float *restrict out,
                       int64_t size) {
  if (!in_runs) {
    for (int64_t i = 0; i < size; i++) out[i] = x[pairs[i]] * turns[i] + x[pairs[size + i]] * turns[size + i];
    return;
  }
  for (int64_t i = 0; i < size; i += LANES) {
    floats first = load(x + pairs[i], LANES) * load(turns + i, LANES);
    floats second = load(x + pairs[size + i], LANES) * load(turns + size + i, LANES);
    store(out + i, first + second, LANES);
  }
}

void run_rowwise(const Worker *worker, const Op *op) {
  int64_t heads = op->x.heads, size = op->x.size, count = worker->rows * heads;
  int in_runs = op->kind == ROTATE && is_in_runs(op->pairs, size);
  for (int64_t item = share_begin(worker, count); item < share_end(worker, count); item++) {
    int64_t row = item / heads, head = item % heads;
    const float *x = address(worker, &op->x, row, head);
    const float *y = op->y.size ? address(worker, &op->y, row, op->kind == ROTATE ? 0 : head) : NULL;
    float *out = address(worker, &op->out, row, head);
    switch (op->kind) {
      case NORMALISE:
        normalise_row(&op->norm, head, x, out);
        for (int64_t i = 0; y && i < size; i++) out[i] += y[i];
        break;
      case ACTIVATE:
        for (int64_t i = 0; i < size; i += LANES) {
          floats active = activate(load(x + i, size - i), op->activation);
          if (y) active *= load(y + i, size - i);
          store(out + i, active, size - i);
        }
        break;
      case ROTATE:
        if (op->norm.size) normalise_row(&op->norm, head, x, worker->scratch);
        rotate_row(op->pairs, in_runs, y, op->norm.size ? worker->scratch : x, out, size);
        break;
      case JOIN:
        memcpy(out, x, size * sizeof(float));
        memcpy(out + size, y, op->y.size * sizeof(float));
    }
  }
}
