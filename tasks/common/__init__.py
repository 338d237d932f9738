"""What all the stages share: errors, units, arrays, hashes, and the memory of a task."""
