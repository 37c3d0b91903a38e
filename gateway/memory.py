"""A process's memory: little work for the garbage collector, and a peak that is given back."""

import asyncio
import ctypes
import gc
from time import process_time

_LOOK_SECONDS = 3
_QUIET_SHARE = 0.02


def calm_garbage_collector() -> None:
    """Imports never become garbage, and a stream frees itself, so open ones need not be walked often."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(10_000, 20, 10)


async def trim_when_quiet() -> None:
    """glibc keeps what has been freed unless it is asked, which takes too long to do under load."""
    trim, was_busy = getattr(ctypes.CDLL(None), "malloc_trim", None), False
    while trim:
        before = process_time()
        await asyncio.sleep(_LOOK_SECONDS)
        is_busy = process_time() - before > _LOOK_SECONDS * _QUIET_SHARE
        if was_busy and not is_busy:
            trim(0)
        was_busy = is_busy
