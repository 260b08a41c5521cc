"""Gives memory back to Linux while a session copies its weights from their files."""

import ctypes
import mmap
import os
import sys
from collections.abc import Callable
from pathlib import Path

from torch import nn


def memory_returner(module: nn.Module) -> Callable[[], None]:
    """A function that drops the module's mapped pages, and the pages of the heap that are free.

    Mapped pages are read again if they are needed. So the module must be alive when it is called,
    and nothing may have written to its weights.
    """
    starts = [each.data_ptr() for each in (*module.parameters(), *module.buffers()) if each.is_cpu]
    maps = [each for each in _private_file_maps() if any(start in each for start in starts)]
    if not maps:
        return lambda: None
    libc = ctypes.CDLL(None)

    def give_back() -> None:
        for each in maps:
            span = (ctypes.c_void_p(each.start), ctypes.c_size_t(len(each)))
            libc.madvise(*span, mmap.MADV_DONTNEED)
        if hasattr(libc, "malloc_trim"):  # Only glibc has it.
            libc.malloc_trim(ctypes.c_size_t(0))

    return give_back


def _private_file_maps() -> list[range]:
    """Their addresses. Any other memory would lose its contents with its pages."""
    table = Path("/proc/self/maps")
    if sys.platform != "linux" or not table.exists():
        return []
    rows = (line.split(maxsplit=5) for line in table.read_bytes().splitlines())
    return [
        range(*(int(end, 16) for end in addresses.split(b"-")))
        for addresses, access, *_, name in rows
        if access == b"rw-p" and name.startswith(b"/") and os.path.isfile(name)
    ]
