"""From one dataset to another, or to another tool's format: shuffle, split, pack and export."""
