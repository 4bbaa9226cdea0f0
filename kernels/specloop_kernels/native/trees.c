// Draft trees: their masks, their validation, and how they grow by a level. Arrays are [batch, nodes] unless noted.
#include "vectors.h"

enum { MAX_NODES = 256, EMPTY = -1 };

// One request. A link that does not point to an earlier node counts as none.
static void fill_tree_mask(const int64_t *parents, int64_t nodes, int64_t *depths, uint8_t *visible) {
  for (int64_t node = 0; node < nodes; node++) {
    int64_t parent = parents[node], linked = parent >= 0 && parent < node;
    if (linked)
      memcpy(visible + node * nodes, visible + parent * nodes, nodes);
    else
      memset(visible + node * nodes, 0, nodes);
    visible[node * nodes + node] = 1;
    depths[node] = linked ? depths[parent] + 1 : 0;
  }
}

int64_t tree_mask(const int64_t *parents, int64_t stride, int64_t *depths, uint8_t *visible, int64_t batch,
                  int64_t nodes) {
  for (int64_t b = 0; b < batch; b++)
    fill_tree_mask(parents + b * stride, nodes, depths + b * nodes, visible + b * nodes * nodes);
  return 0;
}

static int64_t first_flaw(const int64_t *tokens, const int64_t *parents, const uint8_t *covered, int64_t root,
                          int64_t nodes, int64_t vocab) {
  if (tokens[0] != root || parents[0] != EMPTY) return 0;
  for (int64_t node = 1; node < nodes; node++) {
    int64_t token = tokens[node], parent = parents[node];
    if (token == EMPTY && parent == EMPTY) continue;
    if (token < 0 || token >= vocab || (covered && !covered[node])) return node;
    if (parent < 0 || parent >= node || tokens[parent] == EMPTY) return node;
  }
  return EMPTY;
}

int64_t validate_tree(const int64_t *draft_tokens, const int64_t *draft_parents, const int64_t *roots,
                      const int64_t *room, const uint8_t *covered, int64_t *tokens, int64_t *parents, int64_t *depths,
                      uint8_t *visible, int64_t *flaws, int64_t batch, int64_t nodes, int64_t vocab) {
  for (int64_t b = 0, row = 0; b < batch; b++, row += nodes) {
    flaws[b] = roots[b] == EMPTY ? EMPTY
                                 : first_flaw(draft_tokens + row, draft_parents + row, covered ? covered + row : NULL,
                                              roots[b], nodes, vocab);
    int sound = roots[b] != EMPTY && flaws[b] == EMPTY;
    for (int64_t at = row; at < row + nodes; at++) {
      tokens[at] = sound ? draft_tokens[at] : at == row ? roots[b] : EMPTY;
      parents[at] = sound ? draft_parents[at] : EMPTY;
    }
    fill_tree_mask(parents + row, nodes, depths + row, visible + row * nodes);
    for (int64_t at = row; at < row + nodes; at++)
      if (depths[at] > room[b]) tokens[at] = parents[at] = EMPTY;
  }
  return 0;
}

// `children` is [batch, above, width], for the last `above` of the `old` nodes.
int64_t append_level(const int64_t *old_tokens, const int64_t *children, const int64_t *links, const int64_t *ranks,
                     int64_t *tokens, int64_t *parents, int64_t batch, int64_t old, int64_t nodes, int64_t above,
                     int64_t width) {
  for (int64_t b = 0; b < batch; b++)
    for (int64_t node = 0; node < nodes; node++) {
      int64_t token = EMPTY, link = links[node], rank = ranks[node];
      if (node < old)
        token = old_tokens[b * old + node];
      else if (link >= old - above && link < old && rank >= 0 && rank < width && old_tokens[b * old + link] != EMPTY)
        token = children[(b * above + link - (old - above)) * width + rank];
      tokens[b * nodes + node] = token;
      parents[b * nodes + node] = token == EMPTY ? EMPTY : link;
    }
  return 0;
}

// The scores of a dynamic tree's candidates, which are float64 if `wide`.
typedef struct {
  void *values;
  int64_t wide;
} Scores;

INLINE double get(Scores scores, int64_t at) {
  return scores.wide ? ((double *)scores.values)[at] : ((float *)scores.values)[at];
}

INLINE double rounded(Scores scores, double x) { return scores.wide ? x : (float)x; }

INLINE void set(Scores scores, int64_t at, double x) {
  if (scores.wide)
    ((double *)scores.values)[at] = x;
  else
    ((float *)scores.values)[at] = x;
}

// The places, rising, of the `most` highest scores from `first` to `stop`, and their count. Ties go to the earlier.
static int64_t select_best(Scores scores, int64_t first, int64_t stop, int64_t most, int64_t *kept) {
  double lowest = INFINITY;
  int64_t last = -1, count = 0;
  for (int64_t rank = 0; rank < most; rank++) {
    double best = -INFINITY;
    int64_t winner = -1;
    for (int64_t at = first; at < stop; at++) {
      double score = get(scores, at);
      if (score > best && (score < lowest || (score == lowest && at > last))) best = score, winner = at;
    }
    if (winner < 0) break;
    lowest = best, last = winner;
  }
  for (int64_t at = first; at < stop; at++)
    if (get(scores, at) > lowest || (get(scores, at) == lowest && at <= last)) kept[count++] = at;
  return count;
}

// `table` is [5, batch, capacity], as `new_candidates` describes it.
int64_t grow_candidates(int64_t *table, void *values, const int64_t *children, void *log_probabilities, int64_t batch,
                        int64_t capacity, int64_t start, int64_t stop, int64_t width, int64_t expanded, int64_t nodes,
                        double keep_floor, double expand_floor, int64_t wide) {
  int64_t first = 1 + start * width, end = 1 + stop * width, plane = batch * capacity, best[MAX_NODES];
  if (start < 0 || end > capacity || stop + expanded > capacity || expanded > MAX_NODES) return -1;
  Scores scores = {values, wide}, steps = {log_probabilities, wide};
  for (int64_t b = 0, row = 0; b < batch; b++, row += capacity) {
    int64_t *tokens = table + row, *parents = tokens + plane, *scratch_tokens = parents + plane;
    int64_t *scratch_parents = scratch_tokens + plane, *sources = scratch_parents + plane;
    for (int64_t at = first; at < end; at++) {
      int64_t node = (at - 1) / width, child = b * (end - first) + at - first;
      if (sources[node] >= first) return -1;
      tokens[at] = children[child];
      parents[at] = MAX(sources[node], 0);
      double score = rounded(scores, get(scores, row + parents[at]) + get(steps, child));
      int kept = tokens[at] != EMPTY && scratch_tokens[node] != EMPTY && score >= rounded(scores, keep_floor);
      set(scores, row + at, kept ? score : -INFINITY);
    }
    int64_t found = select_best(scores, row + first, row + end, expanded, best), node = stop;
    for (int64_t i = 0; i < found; i++) {
      double score = get(scores, best[i]);
      int64_t rivals = 0, at = best[i] - row;
      for (int64_t other = 0; other < end; other++) rivals += get(scores, row + other) >= score;
      if (score < rounded(scores, expand_floor) || rivals >= nodes) continue;
      scratch_tokens[node] = tokens[at], scratch_parents[node] = (at - 1) / width, sources[node++] = at;
    }
  }
  return 0;
}

int64_t prune_tree(const int64_t *all_tokens, const int64_t *all_parents, void *values, int64_t *tokens,
                   int64_t *parents, int64_t batch, int64_t candidates, int64_t nodes, int64_t wide) {
  if (nodes > MAX_NODES) return -1;
  int64_t kept[MAX_NODES];
  for (int64_t b = 0, row = 0; b < batch; b++, row += candidates) {
    int64_t count = all_tokens[row] < 0 ? 0 : select_best((Scores){values, wide}, row, row + candidates, nodes, kept);
    for (int64_t node = 0; node < nodes; node++) {
      int64_t link = EMPTY;
      while (node < count && link + 1 < count && kept[link + 1] - row <= all_parents[kept[node]]) link++;
      tokens[b * nodes + node] = node < count ? all_tokens[kept[node]] : EMPTY;
      parents[b * nodes + node] = link;
    }
  }
  return 0;
}
