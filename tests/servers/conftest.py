"""These tests start real servers, so they exist only where a whole engine is installed."""

from importlib.util import find_spec

ENGINES = [engine for engine in ("sglang", "vllm") if find_spec(engine)]

collect_ignore = [] if "sglang" in ENGINES else ["test_two_ranks.py", "test_shared_samples.py"]
collect_ignore += [] if ENGINES else ["test_trained_weights.py"]
