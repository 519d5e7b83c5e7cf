"""SGLang's HTTP interface: `/server_info` and `/generate`."""

import json
import math
from collections.abc import Sequence
from typing import Any, ClassVar

from pydantic import BaseModel, model_validator

from sglang_wavefill.engines.common.http import (
    Fetch,
    Prompt,
    RequestFailed,
    ServerInfo,
    TokenLogprobs,
    parse_response,
    parsing,
)
from sglang_wavefill.errors import Failed
from sglang_wavefill.status import KEY, RUST_PREFIX, ReplicaStatus

# SGLang takes this address to mean "no prefill server", and never connects to it.
FAKE_PREFILL = {"bootstrap_host": "2.2.2.2"}


class _SchedulerState(BaseModel):
    wavefill: ReplicaStatus | None = None
    last_gen_throughput: float | None = None

    @model_validator(mode="before")
    @classmethod
    def _find_rust_status(cls, state: Any) -> Any:
        """Recover our status from where `publish` puts it for SGLang's Rust server."""
        match state:
            case {"memory_usage": {"graph": dict(graphs)}}:
                for name in graphs:
                    if name.startswith(RUST_PREFIX):
                        return state | {KEY: json.loads(name.removeprefix(RUST_PREFIX))}
        return state


class SglangInfo(ServerInfo):
    """The response to `/server_info`."""

    engine: ClassVar[str] = "sglang"
    disaggregation_mode: str | None = None
    disaggregation_transfer_backend: str | None = None
    internal_states: list[_SchedulerState]

    @property
    def replicas(self) -> Sequence[ReplicaStatus | None]:
        return [state.wavefill for state in self.internal_states]

    def shows_no_load_since(self, earlier: ServerInfo) -> bool:
        return isinstance(earlier, SglangInfo) and earlier._throughputs() == self._throughputs()

    def extra_request_fields(self, url: str, routed: bool) -> dict[str, Any]:
        """Return the fields that a disaggregated server needs in each request.

        Either half of a prefill-decode pair refuses a plain request, and a decode server whose
        transfer is fake crashes on one.
        """
        mode = self.disaggregation_mode
        if mode == "decode" and self.disaggregation_transfer_backend == "fake":
            return FAKE_PREFILL
        if mode == "prefill" or (mode == "decode" and not routed):
            raise Failed(
                f"{url} is a {mode} server. Give its router as --url, and the decode server as "
                "--status-url"
            )
        return {}

    def _throughputs(self) -> list[float | None]:
        return [state.last_gen_throughput for state in self.internal_states]


class SglangProtocol:
    """The `EngineProtocol` of SGLang's native API."""

    path = "/generate"

    @staticmethod
    async def recognises(fetch: Fetch) -> bool:
        """Return False. A router in front of SGLang need not say so, and SGLang is the default."""
        return False

    async def server_info(self, fetch: Fetch, url: str) -> ServerInfo:
        return parse_response(SglangInfo, await fetch("/server_info"), url, "/server_info")

    def request(self, prompt: Prompt, tokens: int, stream: bool) -> dict[str, Any]:
        sampling = {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True}
        body = {"text" if isinstance(prompt, str) else "input_ids": prompt}
        return body | {"sampling_params": sampling} | ({"stream": True} if stream else {})

    def logprobs_request(self, prompt: Prompt, tokens: int, top: int) -> dict[str, Any]:
        options = {"return_logprob": True, "top_logprobs_num": top}
        return self.request(prompt, tokens, stream=False) | options

    def usage(self, events: Sequence[bytes]) -> dict[str, Any]:
        with parsing(events[-1]):
            meta: dict[str, Any] = json.loads(events[-1])["meta_info"]
            ending = meta["finish_reason"] or {
                "type": "abort",
                "message": "the stream was cut short",
            }
            if ending["type"] == "abort" or not meta["completion_tokens"]:
                raise RequestFailed(f"a request was aborted: {ending.get('message')}")
        return meta

    def logprobs(self, events: Sequence[bytes]) -> list[TokenLogprobs]:
        meta = self.usage(events)
        listed = zip(meta["output_token_logprobs"], meta["output_top_logprobs"], strict=True)
        return [
            TokenLogprobs(chosen[1], {e[1]: math.nan if e[0] is None else e[0] for e in top or ()})
            for chosen, top in listed
        ]
