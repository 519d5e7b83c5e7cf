"""SGLang's HTTP interface: `/server_info` and `/generate`."""

import json
import math
from collections.abc import Sequence
from typing import Any, ClassVar

from pydantic import BaseModel, model_validator

from sglang_wavefill.engines.common.http import (
    Get,
    Prompt,
    RequestFailed,
    ServerInfo,
    TokenLogprobs,
    read_answer,
    reading,
)
from sglang_wavefill.errors import Failed
from sglang_wavefill.status import KEY, RUST_PREFIX, ReplicaStatus

# SGLang's mark for "no prefill server", which is never connected to.
FAKE_PREFILL = {"bootstrap_host": "2.2.2.2"}


class _SchedulerState(BaseModel):
    wavefill: ReplicaStatus | None = None
    last_gen_throughput: float | None = None

    @model_validator(mode="before")
    @classmethod
    def _find_rust_status(cls, state: Any) -> Any:
        match state:
            case {"memory_usage": {"graph": dict(graphs)}}:
                for name in graphs:
                    if name.startswith(RUST_PREFIX):
                        return state | {KEY: json.loads(name.removeprefix(RUST_PREFIX))}
        return state


class SglangInfo(ServerInfo):
    engine: ClassVar[str] = "sglang"
    disaggregation_mode: str | None = None
    disaggregation_transfer_backend: str | None = None
    internal_states: list[_SchedulerState]

    @property
    def replicas(self) -> Sequence[ReplicaStatus | None]:
        return [state.wavefill for state in self.internal_states]

    def shows_no_load_since(self, earlier: ServerInfo) -> bool:
        return isinstance(earlier, SglangInfo) and earlier._rates() == self._rates()

    def fields_for_load(self, url: str, routed: bool) -> dict[str, Any]:
        """A plain request is refused by half of a pair, and crashes one whose transfer is fake."""
        mode = self.disaggregation_mode
        if mode == "decode" and self.disaggregation_transfer_backend == "fake":
            return FAKE_PREFILL
        if mode == "prefill" or (mode == "decode" and not routed):
            raise Failed(
                f"{url} is a {mode} server. Give its router as --url, and the decode server as "
                "--status-url"
            )
        return {}

    def _rates(self) -> list[float | None]:
        return [state.last_gen_throughput for state in self.internal_states]


class SglangProtocol:
    path = "/generate"

    async def describe(self, get: Get, url: str) -> ServerInfo:
        return read_answer(SglangInfo, await get("/server_info"), url, "/server_info")

    def request(self, prompt: Prompt, tokens: int, stream: bool) -> dict[str, Any]:
        sampling = {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True}
        body = {"text" if isinstance(prompt, str) else "input_ids": prompt}
        return body | {"sampling_params": sampling} | ({"stream": True} if stream else {})

    def request_for_steps(self, prompt: Prompt, tokens: int, top: int) -> dict[str, Any]:
        options = {"return_logprob": True, "top_logprobs_num": top}
        return self.request(prompt, tokens, stream=False) | options

    def totals(self, events: Sequence[bytes]) -> dict[str, Any]:
        with reading(events[-1]):
            meta: dict[str, Any] = json.loads(events[-1])["meta_info"]
            ending = meta["finish_reason"] or {
                "type": "abort",
                "message": "the stream was cut short",
            }
            if ending["type"] == "abort" or not meta["completion_tokens"]:
                raise RequestFailed(f"a request was aborted: {ending.get('message')}")
        return meta

    def steps(self, events: Sequence[bytes]) -> list[TokenLogprobs]:
        meta = self.totals(events)
        listed = zip(meta["output_token_logprobs"], meta["output_top_logprobs"], strict=True)
        return [
            TokenLogprobs(chosen[1], {e[1]: math.nan if e[0] is None else e[0] for e in top or ()})
            for chosen, top in listed
        ]
