// Moves each row's accepted path to the end of its text in the KV cache.
#include <stdint.h>
#include <string.h>

// Strides and `size`, the length of one entry, are in bytes.
// Returns 0, or 1 + the first row whose path leaves the `capacity` entries; then nothing has moved.
int64_t compact(char *pool, int64_t layer_stride, int64_t head_stride, int64_t entry_stride, int64_t layers,
                int64_t heads, int64_t capacity, int64_t size, const int64_t *offsets, const int64_t *starts,
                const int64_t *path, const int64_t *count, int64_t rows, int64_t nodes) {
  for (int64_t row = 0; row < rows; row++) {
    if (count[row] <= 0) continue;
    int64_t offset = offsets[row], start = starts[row];
    if (count[row] > nodes || offset < 0 || offset > capacity || start < 0 || start > capacity - offset) return row + 1;
    for (int64_t k = 0; k < count[row]; k++)
      if (path[row * nodes + k] < k || path[row * nodes + k] >= capacity - offset - start) return row + 1;
  }
  for (int64_t row = 0; row < rows; row++)
    for (int64_t k = 0; k < count[row]; k++) {  // in rising order, since sources and destinations overlap
      int64_t gap = path[row * nodes + k] - k;
      if (!gap) continue;
      char *home = pool + (offsets[row] + starts[row] + k) * entry_stride;
      for (int64_t layer = 0; layer < layers; layer++)
        for (int64_t head = 0; head < heads; head++) {
          char *to = home + layer * layer_stride + head * head_stride;
          memmove(to, to + gap * entry_stride, size);
        }
    }
  return 0;
}
