"""Discards our kernels' damaged entries in Triton's compile cache.

A full disk or a copied image can leave one truncated. Triton would then fail at every start
without naming the file, or hand the driver half a binary.
"""

import json
import struct
from functools import cache
from pathlib import Path

import triton

from sglang_wavefill.log import warn_once

from .kv_indices import KERNEL_NAMES

SHARED_KERNEL_NAMES = ("schedule_partitions", "merge_balanced", "merge_two_states", *KERNEL_NAMES)
INDEX_PREFIX = "__grp__"


@cache
def discard_damaged_entries(kernel_names: tuple[str, ...]) -> None:
    """Discard the damaged entries of the named kernels, and of those that operations share."""
    for index in Path(triton.knobs.cache.dir).glob(f"*/{INDEX_PREFIX}*.json"):
        name = index.stem.removeprefix(INDEX_PREFIX)
        if name not in kernel_names + SHARED_KERNEL_NAMES:
            continue
        for path in (index, index.with_name(f"{name}.json"), index.with_name(f"{name}.cubin")):
            if not _is_intact(path):
                warn_once(f"{path} is damaged, so its kernel is compiled again")
                index.unlink(missing_ok=True)  # Without its index, Triton rewrites the entry.
                break


def _is_intact(path: Path) -> bool:
    """Return whether a JSON file parses, or a cubin is as long as its header says."""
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
