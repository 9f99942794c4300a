"""Keeping a steady step free of page faults, by way of glibc's allocator."""

from __future__ import annotations

import ctypes
import functools
import mmap
import platform

import psutil

_FAST_BIN_BYTES, _TRIM_THRESHOLD, _MMAP_MAX = 1, -1, -4  # settings of mallopt, from malloc.h


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    if platform.libc_ver()[0] != "glibc":
        return None
    library = ctypes.CDLL(None)
    library.malloc.restype = ctypes.c_void_p
    return library


def keep_freed_memory() -> None:
    """By default glibc unmaps each large tensor as it is freed, and the next step faults every
    page of it in again.
    """
    if libc := _glibc():
        libc.mallopt(_MMAP_MAX, 0)
        libc.mallopt(_TRIM_THRESHOLD, -1)
        libc.mallopt(_FAST_BIN_BYTES, 0)  # tiny free blocks would keep large ones from merging


def expect(size: int) -> None:
    """Ask for huge pages where the heap will grow. It takes no memory until it is used."""
    if libc := _glibc():
        size = min(size, psutil.virtual_memory().available // 2)
        address = libc.malloc(ctypes.c_size_t(size))
        if address:
            first_page = ctypes.c_void_p(address - address % mmap.PAGESIZE)
            libc.madvise(first_page, ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
            libc.free(ctypes.c_void_p(address))
