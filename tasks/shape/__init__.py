"""From token ids to rows: special tokens, truncation, windows, padding and the emitted columns."""
