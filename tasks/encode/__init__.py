"""From Arrow strings to token ids, equal to those of `tokenizers`."""
