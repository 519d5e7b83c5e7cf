"""What differs between releases in SGLang's model runner."""

from typing import Any


def backend_names(runner: Any) -> tuple[str, str]:
    """Of the backend that prefills, and of the one that decodes."""
    if getattr(runner, "decode_attention_backend_str", None):
        return runner.prefill_attention_backend_str, runner.decode_attention_backend_str
    prefill, decode = runner.server_args.get_attention_backends()  # 0.5.17
    return prefill, decode
