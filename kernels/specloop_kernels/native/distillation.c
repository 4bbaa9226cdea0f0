// The distillation losses of distillation.py, a row at a time, over float32 or bfloat16 logits.
#include <stdlib.h>

#include "vectors.h"

typedef uint16_t logit_halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));

// probability = exp(logit - shift) * scale, for the draft's q and the target's p.
typedef struct {
  float q_shift, q_scale, p_shift, p_scale;
} Softmaxes;

// Lanes past `count` are -inf.
INLINE floats load_logits(const void *logits, int64_t type, int64_t index, int64_t count) {
  if (count >= LANES && type == FLOAT32) return *(const floats *)((const float *)logits + index);
  if (count >= LANES)
    return (floats)(__builtin_convertvector(*(const logit_halves *)((const uint16_t *)logits + index), words) << 16);
  floats x = splat(-INFINITY);
  for (int i = 0; i < count; i++) x[i] = widen(logits, index + i, type);
  return x;
}

INLINE void store_gradient(void *gradient, int64_t type, int64_t index, floats x, int64_t count) {
  if (type == FLOAT32) {
    store((float *)gradient + index, x, count);
    return;
  }
  words nearest_even = (words)x + 0x7fff + ((words)x >> 16 & 1);
  words bits = (words)where(x == x, (floats)nearest_even, splat(NAN));
  logit_halves halves = __builtin_convertvector(bits >> 16, logit_halves);
  if (count >= LANES)
    *(logit_halves *)((uint16_t *)gradient + index) = halves;
  else
    for (int i = 0; i < count; i++) ((uint16_t *)gradient)[index + i] = halves[i];
}

// Leaves exp(logit - shift) in `weights`, and returns the argmax. The shift is the maximum, or 0 if that is -inf.
static int64_t weigh_logits(const void *logits, int64_t type, int64_t start, int64_t vocab, floats *weights,
                            float *shift, float *total) {
  floats peaks = splat(-INFINITY), sums = {0};
  ints blocks = {0};
  for (int64_t v = 0; v < vocab; v += LANES) {
    floats x = load_logits(logits, type, start + v, vocab - v);
    blocks = (ints)where(x > peaks, (floats)((ints){0} + (int32_t)(v / LANES)), (floats)blocks);
    peaks = where(x > peaks, x, peaks);
  }
  int lane = 0;
  for (int i = 1; i < LANES; i++)
    if (peaks[i] > peaks[lane] || (peaks[i] == peaks[lane] && blocks[i] < blocks[lane])) lane = i;
  float peak = peaks[lane] == -INFINITY ? 0 : peaks[lane];
  for (int64_t v = 0; v < vocab; v += LANES)
    sums += weights[v / LANES] = exponential(load_logits(logits, type, start + v, vocab - v) - peak);
  *shift = peak, *total = sum_lanes(sums);
  return (int64_t)blocks[lane] * LANES + lane;
}

static int are_logits(int64_t type, int64_t stride) { return (type == FLOAT32 || type == BFLOAT16) && stride >= 0; }

// Both return 0, 1 for a bad argument, or 2 if memory ran out.
int64_t distillation_forward(const void *draft, int64_t draft_stride, const void *target, int64_t target_stride,
                             int64_t vocab, const float *coverages, Softmaxes *softmaxes, float *alphas,
                             float *short_masses, float *divergences, uint8_t *agrees, int64_t kl, int64_t rows,
                             int64_t draft_type, int64_t target_type) {
  if (rows < 0 || vocab < 1 || !are_logits(draft_type, draft_stride) || !are_logits(target_type, target_stride))
    return 1;
  int64_t status = 0, blocks = CDIV(vocab, LANES);
#pragma omp parallel reduction(max : status)
  {
    floats *q_weights = malloc(2 * blocks * sizeof(floats));
    if (!q_weights) status = 2;
#pragma omp for
    for (int64_t row = 0; row < rows; row++) {
      if (!q_weights) continue;
      floats *p_weights = q_weights + blocks;
      int64_t x_start = row * draft_stride, y_start = row * target_stride;
      Softmaxes s;
      float q_total, p_total, coverage = coverages[row];
      agrees[row] = weigh_logits(draft, draft_type, x_start, vocab, q_weights, &s.q_shift, &q_total) ==
                    weigh_logits(target, target_type, y_start, vocab, p_weights, &s.p_shift, &p_total);
      s.q_scale = 1 / q_total, s.p_scale = p_total == 0 ? 0 : 1 / p_total;
      float log_total = logf(kl ? q_total / p_total : q_total);

      floats alpha = {0}, short_mass = {0}, divergence = {0};
      for (int64_t v = 0; v < vocab; v += LANES) {
        floats q = q_weights[v / LANES] * s.q_scale, p = p_weights[v / LANES] * s.p_scale;
        floats x = load_logits(draft, draft_type, x_start + v, vocab - v) - s.q_shift;
        if (kl) x -= load_logits(target, target_type, y_start + v, vocab - v) - s.p_shift;
        alpha += where((q < coverage * p) | (q != q), q, coverage * p);
        short_mass += where(q < coverage * p, q, splat(0));
        divergence += where(p == 0, splat(0), p * (log_total - x));
      }
      softmaxes[row] = s;
      alphas[row] = sum_lanes(alpha), short_masses[row] = sum_lanes(short_mass);
      divergences[row] = sum_lanes(divergence);
    }
    free(q_weights);
  }
  return status;
}

int64_t distillation_backward(const void *draft, int64_t draft_stride, const void *target, int64_t target_stride,
                              int64_t vocab, const float *coverages, const Softmaxes *softmaxes,
                              const float *short_masses, const float *pulls, const float *pushes,
                              const float *upstream, void *gradient, int64_t rows, int64_t draft_type,
                              int64_t target_type) {
  if (rows < 0 || vocab < 1 || !are_logits(draft_type, draft_stride) || !are_logits(target_type, target_stride))
    return 1;
#pragma omp parallel for
  for (int64_t row = 0; row < rows; row++) {
    Softmaxes s = softmaxes[row];
    float pull = s.p_scale == 0 ? 0 : pulls[row], push = pushes[row], scale = upstream[row];
    float coverage = coverages[row], short_mass = short_masses[row];
    for (int64_t v = 0; v < vocab; v += LANES) {
      floats x = load_logits(draft, draft_type, row * draft_stride + v, vocab - v);
      floats y = load_logits(target, target_type, row * target_stride + v, vocab - v);
      floats q = exponential(x - s.q_shift) * s.q_scale, p = exponential(y - s.p_shift) * s.p_scale;
      floats is_short = where(q < coverage * p, splat(1), splat(0));
      floats slope = pull * (q - p) + push * q * (short_mass - is_short);
      store_gradient(gradient, draft_type, row * vocab + v, slope * scale, vocab - v);
    }
  }
  return 0;
}
