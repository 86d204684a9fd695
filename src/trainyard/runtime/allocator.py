"""Tunes glibc's allocator for tensors on a CPU. With another C library these functions do nothing."""

import ctypes
import functools
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from malloc.h
_MAX_MMAP_THRESHOLD = 2**30  # glibc accepts this threshold from version 2.35
_MAX_MMAP_COUNT = 2**16


def retain_freed_memory() -> None:
    """Keep freed blocks in the heap, so that a training step does not page-fault on all of its activations."""
    set_mmap_threshold(None)
    if libc := _load_glibc():
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def set_mmap_threshold(byte_count: int | None) -> None:
    """Allocate blocks of at least `byte_count` with mmap, outside the heap. None disables mmap."""
    if libc := _load_glibc():
        is_accepted = byte_count and libc.mallopt(_M_MMAP_THRESHOLD, min(byte_count, _MAX_MMAP_THRESHOLD))
        libc.mallopt(_M_MMAP_MAX, _MAX_MMAP_COUNT if is_accepted else 0)


def release_freed_memory() -> None:
    """Return the heap's free pages to the kernel. Call it between phases, since fragmentation grows the heap."""
    if libc := _load_glibc():
        libc.malloc_trim(0)


@functools.cache
def _load_glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
