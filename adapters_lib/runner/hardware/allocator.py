"""Settings of the C allocator, for processes that dac owns."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from malloc.h


def configure_allocator() -> None:
    """Stop glibc returning freed activations to the kernel, which costs page faults each pass."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_THRESHOLD, 2**25)  # the maximum
        mallopt(_TRIM_THRESHOLD, 2**30)
