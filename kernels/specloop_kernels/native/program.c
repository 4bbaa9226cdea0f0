#include "vectors.h"

int64_t instruction_set(void) { return INSTRUCTION_SET; }
