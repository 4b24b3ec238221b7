"""Keeping freed arrays in the process.

By default glibc hands the memory of each case back to the system, and then faults it in again for the next.
"""

from __future__ import annotations

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # the numbers of mallopt's parameters


def keep_freed_memory() -> None:
    """It cannot be undone, so only a process of the checker's own may call it."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_THRESHOLD, 2**25)
        mallopt(_TRIM_THRESHOLD, 2**27)
