// A program is a list of fused ops over fp32 rows, one row for each token. program.py mirrors these structures.
//
// Every sum runs in an order that the row alone decides, so a token's values do not depend on what shares its pass.
#pragma once
#include "vectors.h"

enum { NORMALISE, MATMUL, ACTIVATE, ROTATE, JOIN, ATTEND };
enum { IDENTITY, SILU, GELU, GELU_TANH, RELU, TANH };
enum { DONE, OUT_OF_MEMORY, OUT_OF_BOUNDS };

// `heads` runs of `size` columns, `stride` apart, from column `offset` of a value whose rows are `width` long.
// An absent operand has size 0.
typedef struct { int64_t value, width, offset, heads, stride, size; } Operand;

// `weight` and `bias` may be NULL, and advance by `stride` from head to head. An absent norm has size 0.
typedef struct { const float *weight, *bias; int64_t size, stride, centred; double eps; } Norm;

typedef struct { const char *panels; const float *bias; int64_t outputs, type; } Matrix;

// NORMALISE  out = norm(x) + y
// MATMUL     out = activation(norm(x) times the matrices, side by side) + y; if gated, activation(first) * second
// ACTIVATE   out = activation(x) * y
// ROTATE     out = norm(x) at `pairs`, times the turns y
// JOIN       out = x beside y
// ATTEND     out = attention of the queries x, after the keys y and values z are cached
typedef struct {
  int64_t kind;
  Operand out, x, y, z;
  Norm norm;
  const Matrix *matrices;
  int64_t matrix_count, activation, gated;
  const int32_t *pairs;
  int64_t layer;
  double scale, softcap;
  const float *sinks;
} Op;

// New tokens [rows, new_nodes], the last of `nodes`, for the slots from `first_slot`. Strides count elements.
typedef struct {
  const int64_t *cells, *tokens, *starts, *depths;
  const uint8_t *visible;
  int64_t count, rows, new_nodes, nodes, first_slot;
  int64_t token_strides[2], start_stride, depth_strides[2], visible_strides[3];
} Block;

// A layer's limits by position; 0 is none.
typedef struct { int64_t window, chunk, first, causal; } Span;

// The KV pool [layers, heads, entries, channels], and the blocks whose tokens are the rows of a pass.
typedef struct {
  char *pool;
  const int64_t *offsets;
  const Span *spans;
  const Block *blocks;
  int64_t type, layers, heads, entries, channels, slots, room, block_count;
} Batch;

// One row of a pass, as attention sees it. It sees every node below `dense`, and none from `last` on.
typedef struct {
  const Block *block;
  int64_t row, column, absent, first_entry, start, position, dense, last;
} Token;

// One thread's view of a running program.
typedef struct {
  float *const *values;
  int64_t rows, thread, threads;
  float *scratch;
  const Batch *batch;
  const Token *tokens;
} Worker;

INLINE float *address(const Worker *worker, const Operand *operand, int64_t row, int64_t head) {
  return worker->values[operand->value] + row * operand->width + operand->offset + head * operand->stride;
}

// This thread's share of `count` items.
INLINE int64_t share_begin(const Worker *worker, int64_t count) { return count * worker->thread / worker->threads; }
INLINE int64_t share_end(const Worker *worker, int64_t count) { return count * (worker->thread + 1) / worker->threads; }

void normalise_row(const Norm *norm, int64_t head, const float *x, float *out);
floats activate(floats x, int64_t activation);
void run_rowwise(const Worker *worker, const Op *op);

enum {
  PANEL = 2 * LANES,                     // the outputs that lie together in a packed matrix
  TILE_ROWS = REGISTERS == 32 ? 12 : 6,  // two accumulators each, beside the weights and a broadcast input
  PREFETCH_BYTES = 4096,
  ROUNDED_FLOATS = 16,
};

// 32 activations of one token in int8. `sum` is that of their values, and `starts` are sums of their codes times the
// negated zeros of the weights' formats.
typedef struct __attribute__((may_alias)) { int32_t quads[8]; float scale, sum; int32_t starts[6]; } Rounded;

int64_t block_panel_bytes(int64_t type, int64_t inputs);
void unpack_block_row(const char *panels, int64_t type, int64_t inputs, int64_t output, float *row);
void round_activations(const float *x, int64_t inputs, Rounded *to, int64_t stride);
void multiply_integers(int64_t type, int64_t rows, const char *panel, const Rounded *x, int64_t inputs, int64_t tile,
                       int64_t tiles, floats *restrict sums);

int64_t matmul_scratch(const Op *op, int64_t rows);
void run_matmul(const Worker *worker, const Op *op);

int64_t place_tokens(const Batch *batch, int64_t rows, Token *tokens, int64_t *context);
int64_t attention_scratch(const Batch *batch, const Op *op, int64_t context);
void run_attention(const Worker *worker, const Op *op, int64_t *next_task);
