"""The flows as functions. Each takes its command's flags as keywords."""
