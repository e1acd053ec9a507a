"""`python -m adapters_lib` is `dac`, for launchers that want a module."""

from adapters_lib.cli import main

main()
