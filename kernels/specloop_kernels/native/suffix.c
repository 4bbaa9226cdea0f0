// Counts of every run of at most `max_depth` tokens in a text that grows at its end and shrinks at its start.
//
// It is a burst trie (Heinz, Zobel and Williams, 2002). A run with few occurrences is a leaf that lists where they
// start, and one with more has a child for each next token. So memory is a few nodes for each token, and neither an
// update nor a draft takes longer as the text grows. END separates texts, and no run holds it.
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { END = -1, NONE = -1, ROOT = 0, LEAF_SIZE = 8, MOST_NODES = 256 };

typedef struct {
  int32_t token, parent, count;
  int32_t rank;   // among its parent's children, which are kept in order of falling count
  int32_t chain;  // the next node of its hash bucket, or the next free node
  int32_t child_count;  // NONE for a leaf
  union {
    int32_t *children;
    int64_t first;  // a leaf's latest start; `later` links the rest
  };
} Node;

typedef struct {
  int64_t max_depth, start, stop, mask;  // position p of the text, from `start` to `stop`, is entry p & mask
  int32_t *tokens;
  int64_t *later;
  Node *nodes;
  int32_t *buckets;  // as many as `capacity`
  int64_t used, capacity;
  int32_t free;
  int failed;  // an allocation did, after which the trie must only be freed
} Trie;

static int32_t token_at(const Trie *trie, int64_t position) {
  return position < trie->stop ? trie->tokens[position & trie->mask] : END;
}

static int32_t *bucket(const Trie *trie, int32_t parent, int32_t token) {
  uint64_t key = ((uint64_t)parent << 32 | (uint32_t)token) * 0x9E3779B97F4A7C15u;
  return &trie->buckets[(key >> 32) & (trie->capacity - 1)];
}

static int32_t find_child(const Trie *trie, int32_t parent, int32_t token) {
  int32_t id = *bucket(trie, parent, token);
  while (id != NONE && (trie->nodes[id].parent != parent || trie->nodes[id].token != token)) id = trie->nodes[id].chain;
  return id;
}

static void add_to_bucket(Trie *trie, int32_t id) {
  int32_t *head = bucket(trie, trie->nodes[id].parent, trie->nodes[id].token);
  trie->nodes[id].chain = *head;
  *head = id;
}

// Called when no node is free, so every node but the root is in a bucket.
static int grow_nodes(Trie *trie) {
  int64_t capacity = trie->capacity ? 2 * trie->capacity : 256;
  Node *nodes = capacity <= INT32_MAX ? realloc(trie->nodes, capacity * sizeof *nodes) : NULL;
  if (nodes) trie->nodes = nodes;
  int32_t *buckets = nodes ? realloc(trie->buckets, capacity * sizeof *buckets) : NULL;
  if (!buckets) return 0;
  trie->buckets = memset(buckets, 0xFF, capacity * sizeof *buckets);
  trie->capacity = capacity;
  for (int32_t id = ROOT + 1; id < trie->used; id++) add_to_bucket(trie, id);
  return 1;
}

static int32_t new_leaf(Trie *trie, int32_t parent, int32_t token) {
  if (trie->free == NONE && trie->used == trie->capacity && !grow_nodes(trie)) return NONE;
  Node *above = &trie->nodes[parent];
  int32_t rank = above->child_count;
  if (!(rank & (rank - 1))) {  // the array doubles at each power of two
    int32_t *children = realloc(above->children, (rank ? 2 * (size_t)rank : 1) * sizeof *children);
    if (!children) return NONE;
    above->children = children;
  }
  int32_t id = trie->free == NONE ? trie->used++ : trie->free;
  if (id == trie->free) trie->free = trie->nodes[id].chain;
  trie->nodes[id] = (Node){.token = token, .parent = parent, .rank = rank, .child_count = NONE, .first = NONE};
  above->children[above->child_count++] = id;
  add_to_bucket(trie, id);
  return id;
}

// Adds 1 or -1. The node first changes places with the first or the last of its siblings that have its count.
static void change_count(Trie *trie, int32_t id, int change) {
  Node *node = &trie->nodes[id], *above = &trie->nodes[node->parent];
  int32_t low = change > 0 ? 0 : node->rank, high = change > 0 ? node->rank : above->child_count;
  int32_t highest = change > 0 ? node->count : node->count - 1;
  while (low < high) {  // the first rank whose count is at most `highest`
    int32_t middle = (low + high) / 2;
    if (trie->nodes[above->children[middle]].count > highest) low = middle + 1;
    else high = middle;
  }
  int32_t rank = change > 0 ? low : low - 1, other = above->children[rank];
  above->children[node->rank] = other;
  trie->nodes[other].rank = node->rank;
  above->children[rank] = id;
  node->rank = rank;
  node->count += change;
}

// Records the runs from `start` that are longer than this node's, which has `depth` tokens and has counted it.
static void insert_below(Trie *trie, int32_t id, int64_t depth, int64_t start) {
  for (; depth < trie->max_depth && !trie->failed; depth++) {
    Node *node = &trie->nodes[id];
    if (node->child_count == NONE && node->count <= LEAF_SIZE) {
      trie->later[start & trie->mask] = node->first;
      node->first = start;
      return;
    }
    if (node->child_count == NONE) {  // it bursts
      int64_t each = node->first;
      node->child_count = 0;
      node->children = NULL;
      while (each != NONE) {
        int64_t next = trie->later[each & trie->mask];
        insert_below(trie, id, depth, each);
        each = next;
      }
    }
    int32_t token = token_at(trie, start + depth);
    if (token == END || trie->failed) return;
    int32_t child = find_child(trie, id, token);
    if (child == NONE && (child = new_leaf(trie, id, token)) == NONE) {
      trie->failed = 1;
      return;
    }
    change_count(trie, id = child, 1);
  }
}

// Its count is 0, so it is its parent's last child.
static void free_node(Trie *trie, int32_t id) {
  Node *node = &trie->nodes[id];
  int32_t *link = bucket(trie, node->parent, node->token);
  while (*link != id) link = &trie->nodes[*link].chain;
  *link = node->chain;
  if (node->child_count != NONE) free(node->children);
  trie->nodes[node->parent].child_count--;
  node->child_count = NONE;
  node->chain = trie->free;
  trie->free = id;
}

static void remove_start(Trie *trie, int64_t start) {
  int32_t id = ROOT, token;
  int64_t depth = 0;
  while (depth < trie->max_depth && trie->nodes[id].child_count != NONE && (token = token_at(trie, start + depth)) != END) {
    change_count(trie, id = find_child(trie, id, token), -1);
    depth++;
  }
  if (depth < trie->max_depth && trie->nodes[id].child_count == NONE) {
    int64_t *link = &trie->nodes[id].first;
    while (*link != start) link = &trie->later[*link & trie->mask];
    *link = trie->later[start & trie->mask];
  }
  while (id != ROOT && !trie->nodes[id].count) {
    int32_t parent = trie->nodes[id].parent;
    free_node(trie, id);
    id = parent;
  }
}

static int make_room(Trie *trie, int64_t length) {
  if (trie->tokens && length <= trie->mask + 1) return 1;
  int64_t size = 256;
  while (size < length) size *= 2;
  int32_t *tokens = malloc(size * sizeof *tokens);
  int64_t *later = calloc(size, sizeof *later);
  if (!tokens || !later) {
    free(tokens);
    free(later);
    return 0;
  }
  for (int64_t position = trie->start; position < trie->stop; position++) {
    tokens[position & (size - 1)] = trie->tokens[position & trie->mask];
    later[position & (size - 1)] = trie->later[position & trie->mask];
  }
  free(trie->tokens);
  free(trie->later);
  trie->tokens = tokens;
  trie->later = later;
  trie->mask = size - 1;
  return 1;
}

int64_t suffix_free(Trie *trie) {
  for (int64_t id = 0; id < trie->used; id++)
    if (trie->nodes[id].child_count != NONE) free(trie->nodes[id].children);
  free(trie->nodes);
  free(trie->buckets);
  free(trie->tokens);
  free(trie->later);
  free(trie);
  return 0;
}

// Returns the trie's address, or 0 if there is no memory.
int64_t suffix_new(int64_t max_depth) {
  Trie *trie = calloc(1, sizeof *trie);
  if (!trie) return 0;
  trie->max_depth = max_depth;
  trie->free = NONE;
  if (!grow_nodes(trie)) return suffix_free(trie);
  trie->nodes[trie->used++] = (Node){.parent = NONE};
  return (intptr_t)trie;
}

// Returns 1 if there is no memory.
int64_t suffix_append(Trie *trie, const int64_t *tokens, int64_t count) {
  if (trie->failed || !make_room(trie, trie->stop - trie->start + count)) return 1;
  // The runs that met the text's end go on now, so their starts are taken out and put in again.
  int64_t first = trie->stop - trie->start < trie->max_depth ? trie->start : trie->stop - trie->max_depth + 1;
  for (int64_t start = first; start < trie->stop; start++) remove_start(trie, start);
  for (int64_t index = 0; index < count; index++) trie->tokens[trie->stop++ & trie->mask] = tokens[index];
  for (int64_t start = first; start < trie->stop; start++) insert_below(trie, ROOT, 0, start);
  return trie->failed;
}

int64_t suffix_drop(Trie *trie, int64_t count) {
  for (; count > 0 && trie->start < trie->stop && !trie->failed; count--) remove_start(trie, trie->start++);
  return trie->failed;
}

int64_t suffix_read(const Trie *trie, int64_t *tokens) {
  for (int64_t position = trie->start; position < trie->stop; position++) *tokens++ = token_at(trie, position);
  return 0;
}

// The occurrences of one run: a node that has children, or else the position after each.
typedef struct {
  int32_t node, count;
  int64_t ends[LEAF_SIZE];
} Run;

// The run with one more token, after which it has `depth` tokens.
static Run extend(const Trie *trie, const Run *run, int32_t token, int64_t depth) {
  Run longer = {.node = NONE};
  if (run->node == NONE) {
    for (int index = 0; index < run->count; index++)
      if (token_at(trie, run->ends[index]) == token) longer.ends[longer.count++] = run->ends[index] + 1;
    return longer;
  }
  int32_t id = find_child(trie, run->node, token);
  if (id == NONE) return longer;
  const Node *node = &trie->nodes[id];
  if (node->child_count != NONE || depth == trie->max_depth) return (Run){.node = id, .count = node->count};
  for (int64_t start = node->first; start != NONE; start = trie->later[start & trie->mask])
    longer.ends[longer.count++] = start + depth;
  return longer;
}

typedef struct {
  int32_t token, count;
} Follower;

// Keeps the `width` commonest in order, with ties to the lower token. Returns how many there now are.
static int rank_follower(Follower *best, int held, int width, Follower new) {
  int place = held;
  for (; place > 0; place--) {
    Follower before = best[place - 1];
    if (before.count > new.count || (before.count == new.count && before.token < new.token)) break;
    if (place < width) best[place] = before;
  }
  if (place < width) best[place] = new;
  return held < width ? held + 1 : held;
}

// The commonest next tokens of a run with this probability, less those whose own would be under `floor`.
static int followers(const Trie *trie, const Run *run, double probability, double floor, int width, Follower *best) {
  int held = 0;
  if (run->node != NONE) {
    const Node *node = &trie->nodes[run->node];
    for (int32_t rank = 0; rank < node->child_count; rank++) {
      const Node *child = &trie->nodes[node->children[rank]];
      if (probability * ((double)child->count / run->count) < floor) break;
      if (held == width && child->count < best[width - 1].count) break;
      held = rank_follower(best, held, width, (Follower){child->token, child->count});
    }
    return held;
  }
  for (int index = 0; index < run->count; index++) {
    Follower each = {token_at(trie, run->ends[index]), 0};
    int is_first = 1;
    for (int other = 0; other < run->count; other++)
      if (token_at(trie, run->ends[other]) == each.token) {
        each.count++;
        is_first &= other >= index;
      }
    if (is_first && each.token != END && probability * ((double)each.count / run->count) >= floor)
      held = rank_follower(best, held, width, each);
  }
  return held;
}

typedef struct {
  double token, parent, share, probability;
} Drafted;

// A node of the draft, with its followers that have not been drafted yet.
typedef struct {
  Run run;
  double probability;
  int level, next, held;
  Follower *followers;
} Growing;

// The likeliest `most` nodes after a match of `length` tokens. Returns how many there are.
static int grow(const Trie *trie, Run match, int64_t length, int most, int depth, int width, double floor,
                Follower *scratch, Drafted *draft) {
  Growing nodes[MOST_NODES];
  nodes[0] = (Growing){.run = match, .probability = 1};
  int count = 0;
  for (; count < most; count++) {
    Growing *newest = &nodes[count];
    newest->followers = scratch + count * width;
    if (newest->level < depth) newest->held = followers(trie, &newest->run, newest->probability, floor, width, newest->followers);
    Drafted best = {.probability = -1};
    for (int parent = 0; parent <= count; parent++) {
      const Growing *above = &nodes[parent];
      if (above->next == above->held) continue;
      Follower follower = above->followers[above->next];
      double share = (double)follower.count / above->run.count;
      if (above->probability * share > best.probability) best = (Drafted){follower.token, parent, share, above->probability * share};
    }
    if (best.probability < 0) break;
    Growing *above = &nodes[(int)best.parent];
    above->next++;
    Run run = extend(trie, &above->run, (int32_t)best.token, length + above->level + 1);
    nodes[count + 1] = (Growing){.run = run, .probability = best.probability, .level = above->level + 1};
    draft[count] = best;
  }
  return count;
}

// `out` gets the best draft's expected tokens, the length of its match, two unused values, and then its nodes.
// Returns how many nodes it has, or -1 if there is no memory. `nodes` is at most MOST_NODES - 1.
int64_t suffix_draft(const Trie *trie, const int64_t *tail, int64_t tail_length, int64_t nodes, int64_t depth,
                     int64_t width, double factor, double offset, double floor, double *out) {
  Follower *scratch = trie->failed ? NULL : malloc((nodes * width + 1) * sizeof *scratch);
  if (!scratch) return -1;
  int64_t best_count = 0;
  for (int64_t length = 1; length <= tail_length && length < trie->max_depth; length++) {
    Run match = {.node = ROOT, .count = 1};
    for (int64_t index = 0; index < length && match.count; index++)
      match = extend(trie, &match, tail[tail_length - length + index], index + 1);
    if (!match.count) break;
    Drafted draft[MOST_NODES];
    int most = fmax(0, fmin(nodes, factor * length + offset + 1e-6));
    int count = grow(trie, match, length, most, fmin(depth, trie->max_depth - length), width, floor, scratch, draft);
    double expected = 0;
    for (int index = 0; index < count; index++) expected += draft[index].probability;
    expected = nearbyint(expected * 1e9) / 1e9;  // so that rounding breaks no tie
    if (count && (!best_count || expected >= out[0])) {
      out[0] = expected;
      out[1] = length;
      memcpy(out + 4, draft, count * sizeof *draft);
      best_count = count;
    }
  }
  free(scratch);
  return best_count;
}
