// The arrays of Python's `StepLayout`. No kernel writes them, so they may be read before await_predecessor.
#pragma once

struct Step {
  const int *positions, *owners, *logit_rows, *counts, *query_starts, *lengths, *causal, *table_starts,
      *window_starts, *slots, *pages;
};
