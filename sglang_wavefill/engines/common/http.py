"""The interface to an engine's HTTP API, in the same terms for every engine."""

from abc import abstractmethod
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

from pydantic import BaseModel, ValidationError

from sglang_wavefill.errors import Failed
from sglang_wavefill.settings import PREFIX
from sglang_wavefill.status import RankStatus, ReplicaStatus

NO_STATUS = (
    "it reports no wavefill status, so it was started without `--attention-backend wavefill`, "
    "or the plugin did not load, or its log says why the flag never reached its workers"
)

# Nodes may keep their files in different places, and may have different cards.
NODE_SETTINGS = {"tuned_dir", "cache_dir", "sm_count"}

Prompt = str | list[int]
Fetch = Callable[..., Awaitable[bytes]]
"""Requests a path and returns the body. It posts if it is given `json`, with any `headers`."""
Model = TypeVar("Model", bound=BaseModel)


class RequestFailed(Failed):
    """One request's failure, after which the server may still serve others."""

    def __init__(self, message: str, http_status: int | None = None) -> None:
        super().__init__(message)
        self.http_status = http_status


class TokenLogprobs(NamedTuple):
    """One generated token, and the most likely tokens at its position."""

    token: int
    top: dict[int, float]
    """Log-probabilities by token id. Whatever the server sends for NaN or infinity is NaN here."""


class ServerInfo(BaseModel):
    """What a running server says of itself and of wavefill."""

    engine: ClassVar[str]
    version: str | None = None
    model_path: str | None = None

    @property
    @abstractmethod
    def replicas(self) -> Sequence[ReplicaStatus | None]:
        """The status of each group of ranks that has its own batch, or `None` for a silent one."""

    @property
    def ranks(self) -> list[RankStatus]:
        """Every rank's status, which is an empty list for a stock server.

        Under data-parallel attention one replica answers many times, so repeats are dropped.
        """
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
        """Why the server does not decode with our kernels on every rank, or `None` if it does."""
        ranks = self.ranks
        return next(filter(None, (rank.problem for rank in ranks)), None) if ranks else NO_STATUS

    @property
    def mismatch(self) -> str | None:
        """How the ranks differ in version or settings, or `None` if they do not."""
        stated: dict[str, tuple[RankStatus, Any]] = {}
        for rank in self.ranks:
            facts = {"wavefill version": rank.version} if rank.version else {}
            for name in sorted(rank.settings.keys() - NODE_SETTINGS):
                facts[PREFIX + name.upper()] = rank.settings[name]
            for name, value in facts.items():
                first, expected = stated.setdefault(name, (rank, value))
                if value != expected:
                    return f"{name} is {_on(expected, first)}, but {_on(value, rank)}"
        return None

    def shows_no_load_since(self, earlier: "ServerInfo") -> bool:
        """Return whether the server has generated nothing since `earlier`, if its engine says."""
        return False

    def extra_request_fields(self, url: str, routed: bool) -> dict[str, Any]:
        """Return the fields that each generation request must add for this server.

        `routed` is whether requests go through a router. Raises `Failed` if the server cannot take
        them that way.
        """
        return {}


def _on(value: object, rank: RankStatus) -> str:
    return f"{'auto' if value is None else value} on rank {rank.rank} of {rank.host}"


class EngineProtocol(Protocol):
    """Builds one engine's generation requests and parses its responses.

    Requests are greedy and ignore end-of-text. A response that is not streamed is one event.
    """

    path: str
    """Where generation requests are posted."""

    @staticmethod
    async def recognises(fetch: Fetch) -> bool:
        """Return whether the server says that it is this engine."""

    async def server_info(self, fetch: Fetch, url: str) -> ServerInfo:
        """Ask the server for its version, model and status. `url` names it in messages."""

    def request(self, prompt: Prompt, tokens: int, stream: bool) -> dict[str, Any]:
        """Return the body of a request for `tokens` new tokens.

        Each event of a stream must carry the `completion_tokens` so far.
        """

    def logprobs_request(self, prompt: Prompt, tokens: int, top: int) -> dict[str, Any]:
        """Return the body of a request that also asks for each position's `top` tokens."""

    def usage(self, events: Sequence[bytes]) -> dict[str, Any]:
        """Return a response's `completion_tokens`, `prompt_tokens` and any `cached_tokens`.

        The last two events are enough. Raises `RequestFailed`, since errors and aborts also come
        with status 200.
        """

    def logprobs(self, events: Sequence[bytes]) -> list[TokenLogprobs]:
        """Return each generated token's log-probabilities, from all of a response's events."""


def parse_response(model: type[Model], body: bytes, url: str, path: str) -> Model:
    """Parse a JSON body as `model`, or raise `Failed` with the likely cause of the mismatch."""
    try:
        return model.model_validate_json(body)
    except ValidationError as error:
        if {"wavefill", "replicas", "format_version"} & set(error.errors()[0]["loc"]):
            raise Failed(f"{url} runs a later wavefill, so upgrade this one") from None
        raise Failed(
            f"{url}{path} is not an SGLang or vLLM server's. If that is a router, give the URL of "
            "the server that decodes"
        ) from None


@contextmanager
def parsing(event: bytes) -> Iterator[None]:
    """Turn any error in parsing a response's event into a `RequestFailed` that quotes it."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError):
        said = event[:300].decode(errors="replace").strip()
        raise RequestFailed(f"the answer is not a generation: {said}") from None
