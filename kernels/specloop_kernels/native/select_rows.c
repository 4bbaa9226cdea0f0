// Copying some outputs of a matrix of integer blocks into new panels, with their codes and scales unchanged.
#include "blocks.h"

// One block of output `source` of a panel -> output `place` of another, whose bytes start at 0.
static void copy_block(Format format, int64_t block, const words *from, int source, words *to, int place) {
  int rows_of_halves = format.is_k ? 2 * (block % SUPER_BLOCKS == 0) : 1 + format.has_minimum;
  for (int row = 0; row < rows_of_halves; row++, from++, to++)
    memcpy((char *)to + 2 * place, (const char *)from + 2 * source, 2);
  if (format.is_k) {
    for (int row = 0; row < 2; row++) ((char *)to)[row * PANEL + place] = ((const char *)from)[row * PANEL + source];
    from++, to++;
  }
  // 8-bit codes and high bits come in pairs of vectors, one for each half of the panel.
  int pairs = format.bits == 8 ? QUADS : format.bits - 4;
  for (int pair = 0; pair < pairs; pair++, from += 2, to += 2)
    to[place / LANES][place % LANES] = from[source / LANES][source % LANES];
  if (format.bits == 8) return;
  for (int quad = 0; quad < QUADS; quad++) {
    uint32_t nibbles = from[quad][source % LANES] >> source / LANES * 4 & 0x0f0f0f0f;
    to[quad][place % LANES] |= nibbles << place / LANES * 4;
  }
}

// Rows `ids` of `panels` -> `selected`, which holds zeros.
int64_t select_block_rows(const char *panels, int64_t type, int64_t outputs, int64_t inputs, const int64_t *ids,
                          int64_t count, char *selected) {
  Format format = format_of(type);
  int64_t blocks = CDIV(inputs, BLOCK), size = vectors_before(format, blocks) * VECTOR_BYTES;
  for (int64_t i = 0; i < count; i++) {
    if (ids[i] < 0 || ids[i] >= outputs) return OUT_OF_BOUNDS;
    const words *from = (const words *)(panels + ids[i] / PANEL * size);
    words *to = (words *)(selected + i / PANEL * size);
    for (int64_t block = 0; block < blocks; block++) {
      int64_t first = vectors_before(format, block);
      copy_block(format, block, from + first, ids[i] % PANEL, to + first, i % PANEL);
    }
  }
  return DONE;
}
