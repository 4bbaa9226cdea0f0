// Runs a program in one parallel region, with a barrier between its ops.
#include "program.h"

#include <omp.h>
#include <stdlib.h>

int64_t instruction_set(void) { return INSTRUCTION_SET; }

// In floats, so that every part of the arena starts a cache line.
static int64_t padded(int64_t count) { return CDIV(count, 16) * 16; }

static int fits(const Batch *batch, const Op *op) {
  return op->layer < batch->layers && op->y.heads <= batch->heads && op->y.size + op->z.size <= batch->channels;
}

static void run_ops(const Worker *worker, const Op *ops, int64_t count, int64_t *next_task) {
  for (int64_t i = 0; i < count; i++) {
    if (i) {
#pragma omp barrier
    }
    if (ops[i].kind == MATMUL)
      run_matmul(worker, ops + i);
    else if (ops[i].kind == ATTEND)
      run_attention(worker, ops + i, next_task + i);
    else
      run_rowwise(worker, ops + i);
  }
}

// The first `given` values are the caller's inputs and outputs. The rest are temporaries, made here.
int64_t run_program(const Op *ops, int64_t count, const int64_t *widths, int64_t value_count, float *const *addresses,
                    int64_t given, int64_t rows, const Batch *batch, int64_t threads) {
  Token *tokens = batch ? malloc(rows * sizeof(Token)) : NULL;
  int64_t context = 0, scratch = 0, temporaries = 0, next_task[count];
  int64_t status = !batch ? DONE : !tokens ? OUT_OF_MEMORY : place_tokens(batch, rows, tokens, &context);
  for (int64_t i = 0; i < count && status == DONE; i++) {
    const Op *op = ops + i;
    next_task[i] = 0;
    if (op->kind == ATTEND && !(batch && fits(batch, op)))
      status = OUT_OF_BOUNDS;
    else if (op->kind == ATTEND)
      scratch = MAX(scratch, attention_scratch(batch, op, context));
    else
      scratch = MAX(scratch, op->kind == MATMUL ? matmul_scratch(op, rows) : op->x.size);
  }
  scratch = padded(scratch);
  for (int64_t i = given; i < value_count; i++) temporaries += padded(rows * widths[i]);
  float *arena = status == DONE ? aligned_alloc(64, (threads * scratch + temporaries + 16) * sizeof(float)) : NULL;
  if (arena) {
    float *values[value_count], *next = arena + threads * scratch;
    memcpy(values, addresses, given * sizeof(float *));
    for (int64_t i = given; i < value_count; next += padded(rows * widths[i++])) values[i] = next;
#pragma omp parallel num_threads(threads)
    {
      int64_t thread = omp_get_thread_num();
      Worker worker = {values, rows, thread, omp_get_num_threads(), arena + thread * scratch, batch, tokens};
      run_ops(&worker, ops, count, next_task);
    }
  } else if (status == DONE) {
    status = OUT_OF_MEMORY;
  }
  free(arena);
  free(tokens);
  return status;
}
