"""Runs the sparse kernels named in the arguments on each kind of cut, for a sanitizer to watch."""

import sys

from sglang_wavefill.ops.sparse.reference import ListShape, random_problem
from tests.helpers import SPLITS, assert_matches, solve

from .locks import compile_each_kernel_once


def main():
    compile_each_kernel_once()
    lists = ListShape(256, 128, (128, 0, 37, 1)), ListShape(2, 320, (300, 0, 5, 0))
    on_cpu = random_problem(24, lists, "cpu")
    on_cpu.caches[1].indices[0, ::5] = -1
    problem, reference = on_cpu.to("cuda"), on_cpu.reference()
    for kernel in sys.argv[1:]:
        for split in SPLITS.values():
            assert_matches(solve(problem, kernel=kernel, split=split).cpu(), reference)
    print(f"{len(sys.argv[1:]) * len(SPLITS)} launches matched")


if __name__ == "__main__":
    main()
