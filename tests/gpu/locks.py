"""Lets processes that share a card and a compile cache take turns."""

import fcntl
from contextlib import contextmanager
from pathlib import Path

import triton


@contextmanager
def holding(name):
    folder = Path(triton.knobs.cache.dir, "locks")
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / name).open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def compile_each_kernel_once():
    """The first process to want a kernel compiles it. The others wait, and find it in the cache."""
    real = triton.compiler.compile

    def in_turn(source, *arguments, **options):
        with holding(source.hash()):
            return real(source, *arguments, **options)

    triton.compiler.compile = in_turn
