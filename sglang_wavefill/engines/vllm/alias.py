"""What our names stand for in vLLM's registry. The flag is taken off before vLLM looks there."""

from vllm.v1.attention.backend import AttentionBackend


class WavefillAlias(AttentionBackend):  # type: ignore[misc]
    @classmethod
    def validate_configuration(cls, *_: object, **__: object) -> list[str]:
        return [
            "wavefill is chosen for a whole server, by --attention-backend or by that argument of "
            "LLM or EngineArgs. It cannot be named for one kind of layer, or for a draft model"
        ]
