"""What a client needs of an engine's HTTP interface, in the same terms for each."""

from abc import abstractmethod
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

from pydantic import BaseModel, ValidationError

from sglang_wavefill.errors import Failed
from sglang_wavefill.status import RankStatus, ReplicaStatus

from .args import ENGINES

NO_STATUS = (
    "it reports no wavefill status, so it was started without `--attention-backend wavefill`, "
    "or the plugin did not load, or its log says why the flag never reached its workers"
)

Prompt = str | list[int]
Get = Callable[..., Awaitable[bytes]]
"""Takes a path. Given `json` too, and any `headers`, it posts."""
Answer = TypeVar("Answer", bound=BaseModel)


class RequestFailed(Failed):
    """One request's failure, after which the server may still serve others."""

    def __init__(self, message: str, http_status: int | None = None) -> None:
        super().__init__(message)
        self.http_status = http_status


class TokenLogprobs(NamedTuple):
    token: int
    top: dict[int, float]
    """Log-probabilities by token. What the server sends for NaN or infinity is NaN."""


class ServerInfo(BaseModel):
    engine: ClassVar[str]
    version: str | None = None
    model_path: str | None = None

    @property
    @abstractmethod
    def replicas(self) -> Sequence[ReplicaStatus | None]:
        """One for each group of ranks that has its own batch. `None` if it reports nothing."""

    @property
    def releases(self) -> dict[str, str | None]:
        """By engine, as our JSON has them."""
        return dict.fromkeys(ENGINES) | {self.engine: self.version}

    @property
    def ranks(self) -> list[RankStatus]:
        """None at all means stock. Data-parallel attention has one replica answer many times."""
        replicas = self.replicas
        if not any(replicas):
            return []
        distinct = {
            tuple((rank.host, rank.pid) for rank in each.ranks) if each else index: each
            for index, each in enumerate(replicas)
        }
        return [r for each in distinct.values() for r in (each.ranks if each else [RankStatus()])]

    @property
    def problem(self) -> str | None:
        """Why the server does not decode with our kernels on every rank."""
        ranks = self.ranks
        return next(filter(None, (rank.problem for rank in ranks)), None) if ranks else NO_STATUS

    def shows_no_load_since(self, earlier: "ServerInfo") -> bool:
        """False also where the engine does not say."""
        return False

    def fields_for_load(self, url: str, routed: bool) -> dict[str, Any]:
        """What each request must add. Raises `Failed` if the server cannot take load this way."""
        return {}


class EngineProtocol(Protocol):
    """Requests are greedy and ignore end-of-text. An answer that is not streamed is one event."""

    path: str

    async def describe(self, get: Get, url: str) -> ServerInfo: ...

    def request(self, prompt: Prompt, tokens: int, stream: bool) -> dict[str, Any]:
        """Each event of a stream must carry the `completion_tokens` so far."""

    def request_for_steps(self, prompt: Prompt, tokens: int, top: int) -> dict[str, Any]: ...

    def totals(self, events: Sequence[bytes]) -> dict[str, Any]:
        """`completion_tokens`, `prompt_tokens` and any `cached_tokens`, from the last two events.

        Raises `RequestFailed`, since errors and aborts also come with status 200.
        """

    def steps(self, events: Sequence[bytes]) -> list[TokenLogprobs]: ...


def read_answer(kind: type[Answer], body: bytes, url: str, path: str) -> Answer:
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        if {"wavefill", "replicas", "format_version"} & set(error.errors()[0]["loc"]):
            raise Failed(f"{url} runs a later wavefill, so upgrade this one") from None
        raise Failed(
            f"{url}{path} is not an SGLang or vLLM server's. If that is a router, give the URL of "
            "the server that decodes"
        ) from None


@contextmanager
def reading(event: bytes) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError):
        said = event[:300].decode(errors="replace").strip()
        raise RequestFailed(f"the answer is not a generation: {said}") from None
