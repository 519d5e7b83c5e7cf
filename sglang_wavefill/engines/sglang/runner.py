"""What differs between releases in SGLang's model runner, and in its calls to a backend."""

from typing import Any

from ...errors import Unsupported


def backend_names(runner: Any) -> tuple[str, str]:
    """Of the backend that prefills, and of the one that decodes."""
    if getattr(runner, "decode_attention_backend_str", None):
        return runner.prefill_attention_backend_str, runner.decode_attention_backend_str
    prefill, decode = runner.server_args.get_attention_backends()  # 0.5.17
    return prefill, decode


def require_no_options(options: dict[str, Any]) -> None:
    if unknown := [name for name, v in options.items() if v is not None and v is not False]:
        raise Unsupported(f"it asks for {', '.join(unknown)}")
