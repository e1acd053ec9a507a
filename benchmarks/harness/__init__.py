"""What the benchmarks share: base classes, models, timers and result files."""
