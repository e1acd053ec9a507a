"""The benchmarks. Each is a class of options with a `run` method, registered in `__main__`."""
