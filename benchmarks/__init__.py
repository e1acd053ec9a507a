"""The measurements in docs/benchmarks.md. Run one with `python -m benchmarks NAME`."""
