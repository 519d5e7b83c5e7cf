"""vLLM's HTTP interface: `/v1/completions`, and the route that our plugin adds."""

import json
import math
from collections.abc import Sequence
from http import HTTPStatus
from typing import Any, ClassVar

from pydantic import BaseModel, Field, ValidationError

from sglang_wavefill.engines.common.http import (
    Fetch,
    Prompt,
    RequestFailed,
    ServerInfo,
    TokenLogprobs,
    parse_response,
    parsing,
)
from sglang_wavefill.status import EngineStatus, ReplicaStatus, ServerStatus

from .support import STATUS_ARGUMENT, STATUS_PATH

COMPLETIONS_PATH = "/v1/completions"
VERSION_PATH, MODELS_PATH = "/version", "/v1/models"
PYTHON_OWNER, RUST_OWNER = "vllm", "vllm-frontend-rs"  # A model's `owned_by` names the front end.
MINUS_INFINITY = -9999.0  # vLLM sends this for a log-probability of minus infinity.


class _Version(BaseModel):
    version: str


class _Model(BaseModel):
    id: str
    owned_by: str | None = None
    root: str | None = None


class _Models(BaseModel):
    data: list[_Model] = Field(min_length=1)


class _Choice(BaseModel):
    stop_reason: int | str | None = None


class _Completion(BaseModel):
    choices: list[_Choice] = Field(min_length=1)


class VllmInfo(ServerInfo):
    """What vLLM's `/version` and `/v1/models` say, with each replica's status."""

    engine: ClassVar[str] = "vllm"
    statuses: Sequence[ReplicaStatus | None] = (None,)

    @property
    def replicas(self) -> Sequence[ReplicaStatus | None]:
        return self.statuses


class VllmProtocol:
    """The `EngineProtocol` of vLLM's OpenAI-compatible API."""

    path = COMPLETIONS_PATH

    def __init__(self) -> None:
        self._model: str | None = None

    @staticmethod
    async def recognises(fetch: Fetch) -> bool:
        """Return whether the server has vLLM's `/version`, and vLLM owns its model.

        `/server_info` cannot tell: vLLM's development mode has one too, and it can be slow.
        """
        try:
            _Version.model_validate_json(await fetch(VERSION_PATH))
        except RequestFailed as error:
            if not error.http_status or error.http_status >= HTTPStatus.INTERNAL_SERVER_ERROR:
                raise  # The server may still be starting, and could be either engine.
            return False
        except ValidationError:
            return False
        try:
            owner = _Models.model_validate_json(await fetch(MODELS_PATH)).data[0].owned_by
        except ValidationError:
            return False
        return owner in (PYTHON_OWNER, RUST_OWNER)

    async def server_info(self, fetch: Fetch, url: str) -> ServerInfo:
        version = parse_response(_Version, await fetch(VERSION_PATH), url, VERSION_PATH).version
        model = parse_response(_Models, await fetch(MODELS_PATH), url, MODELS_PATH).data[0]
        rust = model.owned_by == RUST_OWNER
        statuses = await (
            _probe_replicas(fetch, url, model.id) if rust else _get_replicas(fetch, url)
        )
        self._model = model.id
        return VllmInfo(version=version, model_path=model.root or model.id, statuses=statuses)

    def request(self, prompt: Prompt, tokens: int, stream: bool) -> dict[str, Any]:
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        if self._model:  # A server needs none, but a router chooses by it.
            body["model"] = self._model
        usage = {"include_usage": True, "continuous_usage_stats": True}
        return body | ({"stream": True, "stream_options": usage} if stream else {})

    def logprobs_request(self, prompt: Prompt, tokens: int, top: int) -> dict[str, Any]:
        """Return a streamed request, because vLLM refuses to write a whole response with a NaN."""
        # A model's default penalty would choose other tokens than the log-probabilities show.
        options = {"logprobs": top, "return_tokens_as_token_ids": True, "repetition_penalty": 1}
        return self.request(prompt, tokens, stream=True) | options

    def usage(self, events: Sequence[bytes]) -> dict[str, Any]:
        """Return the token counts that end a stream, in an event after the last token's."""
        with parsing(events[-1]):
            last = [json.loads(event) for event in events[-2:]]
            usage = last[-1]["usage"]
            ending = [choice for event in last for choice in event["choices"]][-1]["finish_reason"]
            if ending in (None, "abort", "error") or not usage["completion_tokens"]:
                raise RequestFailed(
                    f"a request was aborted: {ending or 'the stream was cut short'}"
                )
            totals = {name: usage[name] for name in ("completion_tokens", "prompt_tokens")}
            if details := usage.get("prompt_tokens_details"):
                totals["cached_tokens"] = details.get("cached_tokens")
        return totals

    def logprobs(self, events: Sequence[bytes]) -> list[TokenLogprobs]:
        self.usage(events)
        parts = [choice["logprobs"] for event in events for choice in json.loads(event)["choices"]]
        return [
            TokenLogprobs(
                _id_of(token), {_id_of(name): _finite_or_nan(p) for name, p in (top or {}).items()}
            )
            for part in parts
            for token, top in zip(part["tokens"], part["top_logprobs"], strict=True)
        ]


async def _get_replicas(fetch: Fetch, url: str) -> Sequence[ReplicaStatus | None]:
    """Return each replica's status from our route, which a stock server lacks."""
    try:
        return parse_response(ServerStatus, await fetch(STATUS_PATH), url, STATUS_PATH).replicas
    except RequestFailed as error:
        if error.http_status != HTTPStatus.NOT_FOUND:
            raise
        return [None]


async def _probe_replicas(fetch: Fetch, url: str, model: str) -> list[ReplicaStatus | None]:
    """Return each replica's status through the Rust front end, by a one-token request to each.

    `None` stands for a replica that answers as stock does. `probe` is the server's side.
    """
    body = {
        "model": model, "prompt": [0], "max_tokens": 1, "temperature": 0, "ignore_eos": True,
        "vllm_xargs": {STATUS_ARGUMENT: 1},
    }  # fmt: skip

    async def ask(headers: dict[str, str]) -> EngineStatus | None:
        answer = await fetch(COMPLETIONS_PATH, json=body, headers=headers)
        reason = parse_response(_Completion, answer, url, COMPLETIONS_PATH).choices[0].stop_reason
        if not isinstance(reason, str):
            return None
        return parse_response(EngineStatus, reason.encode(), url, COMPLETIONS_PATH)

    answers = [first := await ask({})]
    if first and len(first.engines) > 1:
        answers = [await ask({"X-data-parallel-rank": str(rank)}) for rank in first.engines]
    return [answer.replica if answer else None for answer in answers]


def _id_of(token: str) -> int:
    return int(token.removeprefix("token_id:"))


def _finite_or_nan(log_probability: float | None) -> float:
    if log_probability is None or log_probability <= MINUS_INFINITY:
        return math.nan
    return log_probability
