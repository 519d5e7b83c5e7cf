"""`wavefill check` and `ab` against this release's own parser and HTTP server."""

import asyncio
import inspect
import json
import math
import shlex
import socket
from contextlib import asynccontextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import uvicorn
import vllm
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.entrypoints.openai.api_server import build_app
from vllm.entrypoints.openai.completion.serving import OpenAIServingCompletion
from vllm.entrypoints.openai.models.protocol import BaseModelPath
from vllm.entrypoints.openai.models.serving import OpenAIServingModels
from vllm.renderers import renderer_from_config
from vllm.renderers.online_renderer import OnlineRenderer
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine import EngineCoreOutput, FinishReason
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.engine.output_processor import OutputProcessor
from vllm.v1.outputs import LogprobsLists

from sglang_wavefill.ab.load import measure
from sglang_wavefill.ab.logprobs import TOP_TOKENS
from sglang_wavefill.ab.setup import serve_command_of
from sglang_wavefill.deploy.client import Client, open_session
from sglang_wavefill.engines.common.http import RequestFailed
from sglang_wavefill.engines.vllm.args import DEFAULT_PORT, parse_serve_arguments
from sglang_wavefill.engines.vllm.defaults import captured_batches, max_requests
from sglang_wavefill.engines.vllm.support import STATUS_PATH

LLAMA = {
    "architectures": ["LlamaForCausalLM"], "model_type": "llama", "hidden_size": 256,
    "num_attention_heads": 4, "num_hidden_layers": 1, "vocab_size": 10_000,
    "max_position_embeddings": 4_096, "dtype": "bfloat16",
}  # fmt: skip
# Prompts of one token, for which the engine misbehaves.
NAN, ABORT, ERROR, DEATH = [1], [2], [3], [4]


@pytest.fixture(scope="module")
def parser():
    top = FlexibleArgumentParser()
    serve = ServeSubcommand().subparser_init(top.add_subparsers(dest="subparser"))
    return SimpleNamespace(parse=lambda words: top.parse_args(words[1:]), options=serve._actions)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("llama")).joinpath("config.json").write_text(
        json.dumps(LLAMA)
    )
    return str(folder)


class Engine:
    """vLLM's own handling of inputs and outputs, around a core that counts from 100."""

    errored, is_running = False, True

    def __init__(self, config):
        self.vllm_config, self.model_config = config, config.model_config
        self.renderer = renderer_from_config(config)
        self.input_processor = InputProcessor(config, self.renderer)

    def check_admission(self, _):
        pass

    async def is_tracing_enabled(self):
        return False

    async def generate(self, prompt, sampling, request_id, **_):
        assert sampling.temperature == 0 and sampling.ignore_eos
        request = self.input_processor.process_inputs(request_id, prompt, sampling, ("generate",))
        self.input_processor.assign_request_id(request)
        stats = "log_stats" if vllm.__version__ == "0.26.0" else "collect_stats"
        outputs = OutputProcessor(None, **{stats: False})
        outputs.add_request(request, None)
        asked = request.prompt_token_ids
        ending = {ABORT[0]: FinishReason.ABORT, ERROR[0]: FinishReason.ERROR}.get(asked[0])
        for step in range(sampling.max_tokens):
            if asked == DEATH and step:
                raise RuntimeError("the core has died")
            last = step + 1 == sampling.max_tokens
            finish = (ending or FinishReason.LENGTH) if last else None
            output = EngineCoreOutput(request.request_id, [100 + step], finish_reason=finish)
            top, packed = self.top(100 + step, sampling.logprobs, asked == NAN and last), {}
            if hasattr(output, "new_logprobs"):
                output.new_logprobs = top
            else:  # From 0.36 they come once for a batch.
                packed["packed_logprobs"] = top
            for each in outputs.process_outputs([output], **packed).request_outputs:
                yield each

    def top(self, token, count, broken):
        if not count:
            return None
        ranks = np.array([[0, *range(count)]])
        values = -1.0 - ranks
        values[0, -2:] = (math.nan, -math.inf) if broken else values[0, -2:]
        return LogprobsLists(token + ranks, values, np.array([1]), [0])


@pytest.fixture(scope="module")
def serving(parser, model):
    words = f"vllm serve {model} --skip-tokenizer-init --api-key k --served-model-name alias"
    args = parser.parse(words.split())
    args.model = args.model_tag
    config = vllm.config.VllmConfig(AsyncEngineArgs.from_cli_args(args).create_model_config())
    engine, app = Engine(config), build_app(args, ("generate",))
    # A flagged config that an earlier test made in this process would have added our route.
    app.routes[:] = [route for route in app.routes if getattr(route, "path", "") != STATUS_PATH]
    models = OpenAIServingModels(engine, [BaseModelPath("alias", model)])
    takes_chat = "chat_template" in inspect.signature(OnlineRenderer).parameters  # Before 0.36.
    chat = {"chat_template": None, "chat_template_content_format": "auto"} if takes_chat else {}
    renderer = OnlineRenderer(engine.model_config, engine.renderer, request_logger=None, **chat)
    app.state.openai_serving_models, app.state.engine_client = models, engine
    app.state.openai_serving_completion = OpenAIServingCompletion(
        engine, models, online_renderer=renderer, request_logger=None,
        enable_prompt_tokens_details=True,
    )  # fmt: skip

    @asynccontextmanager
    async def client(key="k"):
        server = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_level="critical"))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            running = asyncio.create_task(server.serve([listener]))
            try:
                async with open_session(60, key) as session:
                    yield Client(session, f"http://127.0.0.1:{listener.getsockname()[1]}")
            finally:
                server.should_exit = True
                await running

    def ask(question, **options):
        async def main():
            async with client(**options) as connected:
                await connected.configure_for(connected)
                return await question(connected)

        return asyncio.run(main())

    return ask


def test_a_stock_server_is_recognised(serving, model):
    info = serving(Client.server_info)
    assert (info.engine, info.version, info.model_path) == ("vllm", vllm.__version__, model)
    assert not info.ranks and "no wavefill status" in info.problem
    with pytest.raises(RequestFailed, match="Set WAVEFILL_API_KEY"):
        serving(Client.server_info, key="wrong")


def test_tokens_are_counted_with_no_tokenizer(serving):
    totals = {"completion_tokens": 3, "prompt_tokens": 2, "cached_tokens": 0}
    assert serving(lambda client: client.generate([7, 8], 3)) == totals
    reply = serving(lambda client: client.stream([7, 8], 3))
    assert reply.usage == totals and [tokens for _, tokens in reply.arrivals] == [1, 2, 3, 3]
    point = serving(lambda client: measure(client, [[7], ABORT, [8]], 2, 3, str))
    assert (point.requests, point.errors) == (3, 1)


def test_log_probabilities_come_by_token_and_a_nan_gets_through(serving):
    sound, broken = serving(lambda client: client.logprobs(NAN, 2, TOP_TOKENS))
    assert sound == (100, {100 + rank: -1.0 - rank for rank in range(TOP_TOKENS)})
    assert broken.token == 101 and sum(map(math.isnan, broken.top.values())) == 2


@pytest.mark.parametrize(
    ("prompt", "said"),
    [
        (ABORT, "aborted"),
        (ERROR, "Internal server error"),
        (DEATH, "the core has died"),
        ([7] * 5_000, "maximum context length"),
        ("some text", "skip_tokenizer_init"),
    ],
    ids=lambda each: str(each)[:20],
)
def test_a_failed_request_is_not_counted(serving, prompt, said):
    with pytest.raises(RequestFailed, match=said):
        serving(lambda client: client.stream(prompt, 3))


@pytest.mark.parametrize(
    "line",
    [
        "m",
        "-tp 2 m --max_model_len=1.5k --enable-dbo --no-enforce-eager -dcp=2 -pcp 2 -dp 4 -dpl 2",
        "--model m --tensor-parallel 4 --max-model-len 32K --port 1 --api-key a b --host ::",
        "m --kv-cache-dtype fp8 --kv-cache-dtype-skip-layers 0 --dtype half --max-num-seqs 9 -O3",
        "m --cudagraph-capture-sizes 1 2 --spec-method mtp --spec-tokens 2 --ubatch-size 2",
        'm -sc \'{"method": "ngram"}\' -sc.method mtp -sc.num_speculative_tokens=3',
        "m -cc '{\"max_cudagraph_capture_size\": 1K}' --attention_config.use_non_causal true",
        "m -ac.use_non_causal False -cc.cudagraph_specialize_lora True",
        "m -cc.cudagraph_capture_sizes [8] -cc.cudagraph_capture_sizes=[16] --language-model-only",
    ],
)
def test_arguments_are_read_as_vllm_reads_them(parser, line):
    words = ["vllm", "serve", *shlex.split(line)]
    theirs = parser.parse(words)
    for name, value in vars(parse_serve_arguments(words)).items():
        expected = getattr(theirs, "model_tag" if name == "model_path" else name)
        if name in ("attention_config", "compilation_config") and expected is not None:
            assert bool(value) == (name[:-7] in line or f"-{name[0]}c" in line), name
            expected = {key: getattr(expected, key) for key in value}
        value = value or DEFAULT_PORT if name == "port" else value
        assert (value or None) == (expected or None), name


def test_no_other_option_passes_for_an_abbreviation_of_ours(parser):
    unset = vars(parse_serve_arguments([]))
    for action in parser.options:
        if action.dest not in (*unset, "model"):
            for option in action.option_strings:
                assert vars(parse_serve_arguments([option, "7"])) == unset, option


@pytest.mark.parametrize(
    "named",
    [
        "--attention-backend FLASHINFER -ac.use_non_causal true",
        "-ac.backend FLASHINFER -ac.use_non_causal true",
        "--attention_config.backend=FLASHINFER --attention_config.use_non_causal=true",
        """-ac '{"backend": "FLASHINFER", "use_non_causal": true}'""",
    ],
)
@pytest.mark.parametrize("in_a_script", [False, True])
def test_an_arm_replaces_the_backend_and_nothing_else(parser, tmp_path, named, in_a_script):
    inner = ["vllm", "serve", "m", *shlex.split(named)]
    (script := tmp_path / "serve.sh").write_text(f'exec {shlex.join(inner)} "$@"\n')
    typed = [str(script)] if in_a_script else inner
    words, flags = serve_command_of(typed).switched(
        typed, ["--attention-backend=TRITON_ATTN"], ours=False
    )
    args = parser.parse([*(inner if in_a_script else words), *flags])
    (backend,) = filter(None, (args.attention_backend, args.attention_config.backend))
    assert getattr(backend, "name", backend) == "TRITON_ATTN"
    assert args.attention_config.use_non_causal


@pytest.mark.parametrize(
    "words", ["", "--max-num-seqs 24", "--max-cudagraph-capture-size 70", "--enforce-eager"]
)
def test_the_captured_batches_are_vllms(parser, model, words):
    command = f"vllm serve {model} --skip-tokenizer-init {words}".split()
    args, ours = parser.parse(command), parse_serve_arguments(command)
    args.model, args.max_num_seqs = model, max_requests(ours)
    args.max_num_batched_tokens = 8_192
    config = AsyncEngineArgs.from_cli_args(args).create_engine_config()
    sizes = config.compilation_config.cudagraph_capture_sizes
    assert captured_batches(ours) == [size for size in sizes if size <= args.max_num_seqs]
