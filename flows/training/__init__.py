"""The stages of `train` that follow counting: adding up, and the passes of exact rounds and of Unigram."""
