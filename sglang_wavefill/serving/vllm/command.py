"""A vLLM serve command."""

import json
from collections.abc import Callable, Sequence

from ...engines.vllm.modes import NAME
from ...errors import BadInput
from ..arguments import FLAG
from ..command import Served, Switched
from .arguments import DEFAULT_PORT, backend_of, is_wavefill, parse_serve_arguments
from .spelling import dashed, json_object

ATTENTION_CONFIG = ("--attention-config", "-ac")
BACKEND_OPTIONS = (FLAG, *(f"{option}.backend" for option in ATTENTION_CONFIG))


class VllmServed(Served):
    default_port = DEFAULT_PORT
    parse = staticmethod(parse_serve_arguments)

    @property
    def api_key(self) -> str | None:
        keys: list[str] | None = self.args.api_key
        return keys[0] if keys else self.environment.get("VLLM_API_KEY")

    def switched(self, typed: Sequence[str], flags: Sequence[str], ours: bool) -> Switched:
        """vLLM has one backend for prefill and decode, so an arm's replaces the command's."""
        named = backend_of(self.parse(flags))
        if ours and named:
            raise BadInput(f"in vLLM wavefill is the backend, so only a stock arm can name {named}")
        if not (backend := NAME if ours else named):
            return Switched(without_backend(typed, is_wavefill), list(flags))
        words, naming = without_backend(typed), [FLAG, backend]
        if self.args.attention_config.get("backend") and words == list(typed):
            naming = self._in_attention_config(backend)
        return Switched(words, [*without_backend(flags), *naming])

    def _in_attention_config(self, backend: str) -> list[str]:
        """Where a script names one there, vLLM would refuse the flag beside it.

        Dotted options replace a JSON one whole, and merge only with those that are spelt alike.
        """
        options = [dashed(word).partition("=")[0].rpartition(".")[0] for word in self.words]
        option = next((o for o in options if o in ATTENTION_CONFIG), ATTENTION_CONFIG[0])
        others = {} if option in options else self.args.attention_config
        return [
            f"{option}.{key}={value if isinstance(value, str) else _compact(value)}"
            for key, value in (others | {"backend": backend}).items()
        ]


def without_backend(words: Sequence[str], which: Callable[[str], bool] = bool) -> list[str]:
    """
    >>> without_backend(["m", "--attention_backend", "a", "-ac.backend=b", "-tp", "2"])
    ['m', '-tp', '2']
    >>> without_backend(["-ac", '{"backend": "a", "b": 1}'])
    ['-ac', '{"b":1}']
    """
    kept, rest = [], list(words)
    while rest:
        option, joined, value = dashed(rest[0]).partition("=")
        taken = 1 if joined or option not in (*BACKEND_OPTIONS, *ATTENTION_CONFIG) else 2
        given, rest = rest[:taken], rest[taken:]
        value = value if joined else "".join(given[1:])
        if option in BACKEND_OPTIONS and which(value):
            given = []
        elif option in ATTENTION_CONFIG and which(
            (config := json_object(value)).pop("backend", "")
        ):
            given = [option, _compact(config)]
        kept += given
    return kept


def _compact(value: object) -> str:
    """With no spaces, at which a script's `$WAVEFILL_FLAGS` would be split."""
    return json.dumps(value, separators=(",", ":"))
