"""Asks for the status behind vLLM's Rust front end, by a one-token request to each engine."""

from pydantic import BaseModel, Field

from ...engines.vllm.modes import STATUS_ARGUMENT
from ...status import EngineStatus, ReplicaStatus
from ..protocol import Get, read_answer

COMPLETIONS_PATH = "/v1/completions"


class _Choice(BaseModel):
    stop_reason: int | str | None = None


class _Completion(BaseModel):
    choices: list[_Choice] = Field(min_length=1)


async def probe_replicas(get: Get, url: str, model: str) -> list[ReplicaStatus | None]:
    """`None` stands for an engine that answers as stock does."""
    body = {
        "model": model, "prompt": [0], "max_tokens": 1, "temperature": 0, "ignore_eos": True,
        "vllm_xargs": {STATUS_ARGUMENT: 1},
    }  # fmt: skip

    async def ask(headers: dict[str, str]) -> EngineStatus | None:
        answer = await get(COMPLETIONS_PATH, json=body, headers=headers)
        reason = read_answer(_Completion, answer, url, COMPLETIONS_PATH).choices[0].stop_reason
        if not isinstance(reason, str):
            return None
        return read_answer(EngineStatus, reason.encode(), url, COMPLETIONS_PATH)

    answers = [first := await ask({})]
    if first and len(first.engines) > 1:
        answers = [await ask({"X-data-parallel-rank": str(rank)}) for rank in first.engines]
    return [answer.replica if answer else None for answer in answers]
