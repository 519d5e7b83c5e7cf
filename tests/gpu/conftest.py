import pytest
import triton


@pytest.fixture
def compiles(monkeypatch):
    """Gains an entry whenever this process compiles a kernel, or loads one from the cache."""
    seen = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **k: seen.append(k))
    return seen
