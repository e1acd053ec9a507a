"""Internal: model freezing, RNG state, DDP and compiled models, and argument validation."""
