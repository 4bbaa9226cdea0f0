// Ops on the requests' committed tokens, [batch, capacity]: step bounds, the commit, n-gram search, the step's result.
#include "vectors.h"

enum { EMPTY = -1, COUNTS = 6, MAX_MATCHES = 64 };

int64_t step_bounds(const int64_t *text, const int64_t *lengths, const int64_t *limits, const uint8_t *active,
                    int64_t *roots, int64_t *starts, int64_t *room, int64_t batch, int64_t capacity, int64_t depth,
                    int64_t context_limit) {
  for (int64_t b = 0; b < batch; b++) {
    int64_t start = starts[b] = lengths[b] - 1, fits = MIN(limits[b] - 1, context_limit) - lengths[b];
    roots[b] = active[b] && start >= 0 && start < capacity ? text[b * capacity + start] : EMPTY;
    room[b] = active[b] ? MAX(MIN(fits, depth), 0) : 0;
  }
  return 0;
}

int64_t uncached_text(const int64_t *text, const int64_t *lengths, int64_t *cached, const uint8_t *wanted,
                      int64_t *tokens, int64_t *starts, int64_t *depths, uint8_t *visible, int64_t *newest,
                      int64_t batch, int64_t capacity, int64_t width, int64_t held_back) {
  for (int64_t b = 0; b < batch; b++) {
    int64_t start = starts[b] = MIN(cached[b], lengths[b] - 1);
    int64_t count = wanted[b] && start >= 0 ? MAX(MIN(MIN(lengths[b] - held_back, capacity) - start, width), 0) : 0;
    for (int64_t column = 0, at = b * width; column < width; column++, at++) {
      tokens[at] = column < count ? text[b * capacity + start + column] : EMPTY;
      depths[at] = column;
      for (int64_t other = 0; other < width; other++) visible[at * width + other] = other <= column;
    }
    newest[b] = MAX(count - 1, 0);
    cached[b] += count;
  }
  return 0;
}

int64_t commit_tokens(int64_t *text, int64_t *lengths, const int64_t *limits, int64_t *steps, uint8_t *active,
                      const int64_t *eos_ids, const int64_t *path, const int64_t *emitted, const int64_t *count,
                      int64_t *kept_path, int64_t *kept_emitted, int64_t *kept_count, int64_t batch, int64_t capacity,
                      int64_t nodes, int64_t eos_count) {
  for (int64_t b = 0; b < batch; b++) {
    int64_t kept = 0, ended = 0;
    for (int64_t k = 0, at = b * nodes; k < nodes; k++, at++) {
      int64_t token = emitted[at], column = lengths[b] + k;
      if (column >= 0 && column < capacity) text[b * capacity + column] = token;
      if (k < count[b] && !ended) {
        kept += token != EMPTY;
        ended = token == EMPTY || column + 1 >= limits[b];
        for (int64_t i = 0; i < eos_count; i++) ended |= token == eos_ids[i];
      }
      kept_path[at] = k < kept ? path[at] : EMPTY;
      kept_emitted[at] = k < kept ? token : EMPTY;
    }
    lengths[b] += kept_count[b] = kept;
    steps[b] += count[b] > 0;
    active[b] &= !ended;
  }
  return 0;
}

int64_t pack_result(const int64_t *tokens, const int64_t *parents, const int64_t *draft_tokens,
                    const int64_t *draft_parents, const int64_t *flaws, const int64_t *path, const int64_t *count,
                    const int64_t *kept_path, const int64_t *kept_emitted, const int64_t *kept_count,
                    const uint8_t *active, int64_t *table, int64_t batch, int64_t nodes) {
  for (int64_t b = 0, row = 0; b < batch; b++, row += nodes, table += COUNTS + 4 * nodes) {
    int64_t accepted = MIN(MAX(count[b] - 1, 0), nodes - 1), refused = 0, proposed = 0, flawed = flaws[b] >= 0;
    for (int64_t node = 0; node < nodes; node++) {
      refused |= parents[row + node] == path[row + accepted];
      proposed += node && tokens[row + node] != EMPTY;
    }
    int64_t counts[COUNTS] = {kept_count[b], accepted, accepted + refused, proposed, active[b], flaws[b]};
    const int64_t *parts[] = {kept_emitted, kept_path, flawed ? draft_tokens : tokens, flawed ? draft_parents : parents};
    memcpy(table, counts, sizeof counts);
    for (int i = 0; i < 4; i++) memcpy(table + COUNTS + i * nodes, parts[i] + row, nodes * sizeof *table);
  }
  return 0;
}

// `ring` is [batch, size + 1] entries of `bytes`, and `features` [batch, nodes] of them.
int64_t store_path(char *ring, const char *features, const int64_t *path, const int64_t *count, const int64_t *lengths,
                   int64_t batch, int64_t nodes, int64_t size, int64_t most, int64_t bytes) {
  for (int64_t b = 0; b < batch; b++)
    for (int64_t k = 0; k < MIN(most, nodes); k++) {
      int64_t node = path[b * nodes + k], position = lengths[b] - count[b] - 1 + k;
      if (node >= 0 && node < nodes && position >= 0)
        memcpy(ring + (b * (size + 1) + position % size) * bytes, features + (b * nodes + node) * bytes, bytes);
    }
  return 0;
}

int64_t ngram_search(const int64_t *history, int64_t stride, const int64_t *lengths, int64_t *drafts, int64_t batch,
                     int64_t capacity, int64_t min_ngram, int64_t max_ngram, int64_t depth, int64_t matches,
                     int64_t latest) {
  if (matches < 1 || matches > MAX_MATCHES) return -1;
  for (int64_t b = 0; b < batch; b++) {
    const int64_t *text = history + b * stride;
    int64_t length = MIN(lengths[b], capacity), sizes[MAX_MATCHES] = {0}, starts[MAX_MATCHES];
    // Starts come in the order of preference, so only a longer match passes one that was found before.
    for (int64_t i = 1; i < length && sizes[matches - 1] < max_ngram; i++) {
      int64_t start = latest ? length - i : i, size = 0, rank = matches - 1;
      while (size < MIN(max_ngram, start) && text[start - 1 - size] == text[length - 1 - size]) size++;
      if (size < min_ngram || size <= sizes[rank]) continue;
      for (; rank && sizes[rank - 1] < size; rank--) sizes[rank] = sizes[rank - 1], starts[rank] = starts[rank - 1];
      sizes[rank] = size, starts[rank] = start;
    }
    for (int64_t rank = 0; rank < matches; rank++)
      for (int64_t k = 0; k < depth; k++)
        *drafts++ = sizes[rank] && starts[rank] + k < length ? text[starts[rank] + k] : EMPTY;
  }
  return 0;
}
