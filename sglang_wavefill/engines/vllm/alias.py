"""The placeholder that our backend's names stand for in vLLM's registry."""

from vllm.v1.attention.backend import AttentionBackend


class WavefillAlias(AttentionBackend):  # type: ignore[misc]
    """Refuses to be selected. The plugin takes the server's flag off before vLLM looks here."""

    @classmethod
    def validate_configuration(cls, *_: object, **__: object) -> list[str]:
        return [
            "wavefill is chosen for a whole server, by --attention-backend or by that argument of "
            "LLM or EngineArgs. It cannot be named for one kind of layer, or for a draft model"
        ]
