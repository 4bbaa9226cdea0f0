// A matmul in which each row goes to one of several experts, and the steps around a router.
//
// The rows are grouped by expert and given to matmul.c, so a row's values do not depend on what shares its pass.
#include "program.h"

#include <omp.h>
#include <stdlib.h>

enum {
  TASKS_PER_THREAD = 4,  // so that uneven experts even out
  SIGMOID = -1,          // beside the activations of program.h
  DOTS = 4,              // the outputs that share one read of a row
};

typedef struct { const char *panels; int64_t type; } Expert;

// One of the `parts` that an expert's outputs are cut into.
typedef struct { int64_t expert, part, parts; } Task;

// Expert e has the grouped rows from starts[e] to starts[e + 1]. Route i has row places[i], or -1 if it has no expert.
static void group_routes(const int64_t *routes, int64_t count, int64_t experts, int64_t *starts, int64_t *places) {
  memset(starts, 0, (experts + 1) * sizeof(int64_t));
  for (int64_t i = 0; i < count; i++) places[i] = routes[i] >= 0 && routes[i] < experts ? starts[routes[i] + 1]++ : -1;
  for (int64_t e = 0; e < experts; e++) starts[e + 1] += starts[e];
  for (int64_t i = 0; i < count; i++)
    if (places[i] >= 0) places[i] += starts[routes[i]];
}

static Op matmul_by(const Matrix *matrix, int64_t inputs) {
  Operand x = {.value = 0, .width = inputs, .heads = 1, .size = inputs};
  Operand out = {.value = 1, .width = matrix->outputs, .heads = 1, .size = matrix->outputs};
  return (Op){.kind = MATMUL, .out = out, .x = x, .matrices = matrix, .matrix_count = 1};
}

// Row r of `out` is the sum of `run` routes' results times their shares, added in the order of the routes.
static void sum_routes(const float *results, const int64_t *places, const float *shares, int64_t run, int64_t outputs,
                       int64_t row, float *out) {
  out += row * outputs;
  memset(out, 0, outputs * sizeof(float));
  for (int64_t i = row * run; i < (row + 1) * run; i++) {
    if (places[i] < 0) continue;
    const float *result = results + places[i] * outputs;
    float share = shares ? shares[i] : 1;
    for (int64_t k = 0; k < outputs; k++) out[k] += share * result[k];
  }
}

// Route i multiplies row i / `routes_per_input` of x by expert routes[i]. `bias` and `shares` may be NULL.
// Returns how many experts were read, or -1 if there is no memory.
int64_t multiply_routed(const Expert *table, int64_t experts, int64_t outputs, int64_t inputs, const float *bias,
                        const float *x, int64_t routes_per_input, const int64_t *routes, int64_t count,
                        const float *shares, int64_t routes_per_output, float *out, int64_t threads) {
  int64_t *starts = malloc((experts + 1 + count) * sizeof(int64_t));
  if (!starts) return -1;
  int64_t *places = starts + experts + 1;
  group_routes(routes, count, experts, starts, places);

  Matrix matrices[experts];
  Task tasks[experts + TASKS_PER_THREAD * threads];
  int64_t routed = starts[experts], task_count = 0, read = 0, scratch = 0;
  for (int64_t e = 0; e < experts; e++) {
    int64_t rows = starts[e + 1] - starts[e];
    if (!rows) continue;
    matrices[e] = (Matrix){
        .panels = table[e].panels, .bias = bias ? bias + e * outputs : NULL, .outputs = outputs, .type = table[e].type};
    Op op = matmul_by(matrices + e, inputs);
    scratch = MAX(scratch, CDIV(matmul_scratch(&op, rows), 16) * 16);
    int64_t parts = MIN(threads, CDIV(rows * TASKS_PER_THREAD * threads, routed));
    for (int64_t part = 0; part < parts; part++) tasks[task_count++] = (Task){e, part, parts};
    read++;
  }

  float *arena = aligned_alloc(64, (CDIV(threads * scratch + routed * (inputs + outputs), 16) + 1) * 64);
  if (arena) {
    float *grouped = arena + threads * scratch, *results = grouped + routed * inputs;
#pragma omp parallel num_threads(threads)
    {
#pragma omp for
      for (int64_t i = 0; i < count; i++)
        if (places[i] >= 0)
          memcpy(grouped + places[i] * inputs, x + i / routes_per_input * inputs, inputs * sizeof(float));
#pragma omp for schedule(dynamic)
      for (int64_t i = 0; i < task_count; i++) {
        int64_t expert = tasks[i].expert, first = starts[expert];
        float *values[] = {grouped + first * inputs, results + first * outputs};
        Worker worker = {.values = values, .rows = starts[expert + 1] - first, .thread = tasks[i].part,
                         .threads = tasks[i].parts, .scratch = arena + omp_get_thread_num() * scratch};
        Op op = matmul_by(matrices + expert, inputs);
        run_matmul(&worker, &op);
      }
#pragma omp for nowait
      for (int64_t row = 0; row < count / routes_per_output; row++)
        sum_routes(results, places, shares, routes_per_output, outputs, row, out);
    }
  } else {
    read = -1;
  }
  free(arena);
  free(starts);
  return read;
}

// x [rows, inputs] times a router's `weight` [outputs, inputs], which is too small to be worth packing.
int64_t multiply_unpacked(const float *x, int64_t rows, int64_t inputs, const float *weight, int64_t outputs,
                          float *out, int64_t threads) {
#pragma omp parallel for collapse(2) num_threads(threads) if (rows * inputs * outputs > 1 << 16)
  for (int64_t row = 0; row < rows; row++)
    for (int64_t first = 0; first < outputs; first += DOTS) {
      floats sums[DOTS] = {0};
      for (int64_t k = 0; k < inputs; k += LANES) {
        floats values = load(x + row * inputs + k, inputs - k);
        UNROLL for (int i = 0; i < DOTS; i++) {
          floats weights = load(weight + MIN(first + i, outputs - 1) * inputs + k, inputs - k);
          sums[i] = multiply_add(values, weights, sums[i]);
        }
      }
      for (int i = 0; i < MIN(DOTS, outputs - first); i++) out[row * outputs + first + i] = sum_lanes(sums[i]);
    }
  return DONE;
}

// The last, partial vector takes the same instructions as the others.
int64_t activate_all(const float *x, int64_t count, int64_t activation, float *out, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (count > 1 << 15)
  for (int64_t i = 0; i < count; i += LANES) {
    floats values = load(x + i, count - i);
    if (activation == SIGMOID)
      values = 1 / (1 + exponential(-values));
    else
      values = activate(values, activation);
    store(out + i, values, count - i);
  }
  return DONE;
}
