"""Keeps each race's result as a tuned table, in a folder that ranks and servers may share."""

import fcntl
import hashlib
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import IO

from sglang_wavefill import __version__
from sglang_wavefill.errors import BadInput
from sglang_wavefill.log import logger, warn_once
from sglang_wavefill.planner.devices import Gpu
from sglang_wavefill.tables.entries.base import Entry
from sglang_wavefill.tables.format import empty_table, read_table, write_table

from .base import Race

# A new release of any of these can change a time, and so calls for a new race.
TIMED_PACKAGES = (
    "sglang", "vllm", "torch", "sglang-kernel", "flashinfer-python", "sgl-deep-gemm", "tilelang",
)  # fmt: skip
PATIENCE_SECONDS, POLL_SECONDS = 900.0, 0.1  # A first start may compile for many minutes.


def default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "wavefill")


def installed_versions() -> dict[str, str]:
    versions = {"sglang-wavefill": __version__}
    for package in TIMED_PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def _source_digest() -> str:
    """Return a digest of our kernels and their timing, which may change under one version."""
    package = Path(__file__).parents[1]
    paths = sorted(path for part in ("ops", "bench") for path in (package / part).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def _wait_for(lock: IO[str]) -> None:
    """Wait for the lock's holder, but not for ever: it may be another server, which is frozen."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            return fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        time.sleep(POLL_SECONDS)
    warn_once(f"{lock.name} was held for {PATIENCE_SECONDS:.0f} s, so this rank races by itself")


class RaceCache:
    """The results for one card and one set of versions. A fault in it costs only a race."""

    def __init__(self, folder: Path | None, gpu: Gpu, triton: str) -> None:
        self.folder = Path(os.path.expanduser(folder or default_folder()))
        self._gpu, self._triton = gpu, triton
        self._versions = installed_versions(), _source_digest()

    def path(self, race: Race) -> Path:
        return self.folder / f"{race.spec.kind}-{race.stock}-{self._digest(race)}.json"

    def read(self, race: Race) -> list[Entry]:
        """Return the race's entries, or none if it has no sound table."""
        try:
            table = read_table(self.path(race))
        except (FileNotFoundError, NotADirectoryError):
            return []
        except (BadInput, OSError) as error:
            warn_once(f"a cached race is ignored: {error}")
            return []
        return table.all_entries if table.is_for(self._gpu, self._triton) else []

    def write(self, race: Race, entries: Sequence[Entry]) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            write_table(empty_table(self._gpu, self._triton).with_entries(entries), self.path(race))
        except OSError as error:
            warn_once(
                f"the race cannot be saved in {self.folder} ({error.strerror}), so every start "
                "will run it. Set SGLANG_WAVEFILL_CACHE_DIR to a folder that can be written"
            )

    @contextmanager
    def first_or_after(self, races: Sequence[Race]) -> Iterator[None]:
        """Let the first rank with these races run alone, so that the others find its results.

        The others then go on together. If it left none, they need not fail one after another.
        """
        with ExitStack() as held:
            with suppress(OSError):
                self.folder.mkdir(parents=True, exist_ok=True)
                lock = held.enter_context((self.folder / f".{self._digest(races)}.lock").open("a+"))
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    logger.info(f"wavefill race: waiting for the process that holds {lock.name}")
                    _wait_for(lock)
            yield

    def _digest(self, subject: object) -> str:
        key = repr((subject, self._gpu, self._triton, self._versions))
        return hashlib.sha256(key.encode()).hexdigest()[:16]
