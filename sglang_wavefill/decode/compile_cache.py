"""Mends our kernels' entries in Triton's compile cache.

A full disk or a copied image can leave one cut short. Triton would then fail at every start
without naming the file, or hand the driver half a binary.
"""

import json
import struct
from functools import cache
from pathlib import Path

import triton

from ..kernels import block_table, token_table
from ..kernels.dense import launch as dense
from ..kernels.indexer import launch as indexer
from ..kernels.sparse import launch as sparse
from ..log import warn_once

LAUNCHERS = sparse, dense, indexer, token_table, block_table
KERNEL_NAMES = {name for each in LAUNCHERS for name in each.KERNEL_NAMES}
INDEX_PREFIX = "__grp__"


@cache
def discard_damaged_entries() -> None:
    for index in Path(triton.knobs.cache.dir).glob(f"*/{INDEX_PREFIX}*.json"):
        name = index.stem.removeprefix(INDEX_PREFIX)
        if name not in KERNEL_NAMES:
            continue
        for path in (index, index.with_name(f"{name}.json"), index.with_name(f"{name}.cubin")):
            if not _is_whole(path):
                warn_once(f"{path} is damaged, so its kernel is compiled again")
                index.unlink(missing_ok=True)  # Without its index, Triton rewrites the entry.
                break


def _is_whole(path: Path) -> bool:
    try:
        content = path.read_bytes()
        if path.suffix == ".json":
            return isinstance(json.loads(content), dict)
        # A cubin is an ELF file, which ends with its two tables.
        programs, sections, program_size, program_count, section_size, section_count = (
            struct.unpack_from("<32xQQ6xHHHH", content)
        )
    except (OSError, ValueError, struct.error):
        return False
    end = max(programs + program_size * program_count, sections + section_size * section_count)
    return content.startswith(b"\x7fELF") and end <= len(content)
