"""A local vLLM server with dummy weights, which answers in the form that SGLang's does."""

import argparse
import json
import re
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar

from dummy_model import DRAFT
from flags import DRAFT_TOKENS
from models import DSA, EAGLE, Config
from server import Server

MIN_CACHE_BYTES = 3 << 30
# For each layer. No dense model here takes more than Llama, and this leaves it a margin.
V4_TOKEN_BYTES, DSA_TOKEN_BYTES, TOKEN_BYTES = 1_024, 1_408, 4_608
STATE_BYTES = 3 << 20  # A linear-attention layer keeps a state for each token of a verify.
PREFILL_CHUNK = 8_192
# V4's compressors keep about 7 KB for each token of a prefill. With less, they evict the prompts.
V4_PREFILL_BYTES = 6 * PREFILL_CHUNK * 7_168
RATES_IN_A_RUN, UNTIMED_TOKENS = 2, 16
ARRIVAL_S, MAX_LOGPROBS = 0.01, 128
DRAFT_COUNTER = r"^vllm:spec_decode_num_{}_total\S* (\S+)$"


class VllmServer(Server):
    VARIABLES: ClassVar[dict[str, str]] = {"VLLM_SERVER_DEV_MODE": "1"}  # For /pause.
    READY = ("Application startup complete",)

    def _command(
        self, args: argparse.Namespace, config: Config, batch: int, tokens: int,
        graphs: Sequence[int],
    ) -> list[str]:  # fmt: skip
        self._speculates, rows = args.speculate, DRAFT_TOKENS if args.speculate else 1
        cache_bytes = _cache_bytes(args, config, batch, tokens)
        self.flags = "--attention-backend CUSTOM " * self.ours + (
            f"--load-format dummy --skip-tokenizer-init --max-model-len {args.context_limit} "
            f"--max-num-seqs {batch} --kv-cache-memory-bytes {cache_bytes} "
            f"--max-num-batched-tokens {PREFILL_CHUNK} "
            "--gpu-memory-utilization 0.1 -cc.mode=0 -cc.cudagraph_mode=FULL_DECODE_ONLY "
            f"--cudagraph-capture-sizes {' '.join(str(size * rows) for size in graphs)}"
        )
        if args.stock:
            kind = "mla_attention" if "kv_lora_rank" in config else "full_attention"
            self.flags += f" -ac.backend_per_kind.{kind}={args.stock}"
        if args.heads or args.fp8_cache or (args.model in DSA and not args.bf16_cache):
            self.flags += " --kv-cache-dtype fp8"
        if args.heads:
            self.flags += ' --hf-overrides {"expert_dtype":"fp8"}'
        if "linear_num_key_heads" in config:  # The default compiles for minutes.
            self.flags += " --gdn-prefill-backend triton"
        command = ["vllm", "serve", str(self.log.parent), "--host", "127.0.0.1"]
        if args.speculate:
            self.flags += f" --max-logprobs {MAX_LOGPROBS} -sc.num_speculative_tokens={rows - 1}"
            self.flags += f" -sc.method={'eagle' if args.model in EAGLE else 'mtp'}"
            command += [f"-sc.model={self.log.parent / DRAFT}"] * (args.model in EAGLE)
        if self.accepts_drafts:
            self.flags += " -sc.rejection_sample_method=synthetic"
            self.flags += f" -sc.synthetic_acceptance_length={rows}"
        return [*command, "--port", str(self.port), *self.flags.split()]

    def decode_together(self, inputs: list[list[int]], steps: int) -> None:
        """Generate for longer, since the first prompts decode while the last are prefilled."""
        self.generate(inputs, steps + sum(map(len, inputs)) // PREFILL_CHUNK)

    def rates(self, inputs: list[list[int]], new_tokens: int) -> list[float]:
        """Return tokens/s, from how much longer a long answer takes than a short one.

        vLLM logs its own rate only every few seconds.
        """

        def seconds_for(tokens: int) -> float:
            self.generate(inputs, tokens)
            return time.perf_counter() - self._resumed

        spans = (
            seconds_for(UNTIMED_TOKENS + new_tokens) - seconds_for(UNTIMED_TOKENS)
            for _ in range(RATES_IN_A_RUN)
        )
        rates = [len(inputs) * new_tokens / seconds for seconds in spans]
        if self._speculates:
            with self.log.open("a") as log:
                length = 1 + self._count("accepted_tokens") / self._count("drafts")
                print(f"accept len: {length:.2f}", file=log)
        return rates

    def _count(self, what: str) -> float:
        """Return one of the server's counters of speculation."""
        metrics = self.post("metrics", None).decode()
        return sum(map(float, re.findall(DRAFT_COUNTER.format(what), metrics, re.MULTILINE)))

    def generate(self, inputs: list[list[int]], new_tokens: int, **options: Any) -> list[Any]:
        """Generate, with vLLM paused until it has the whole batch.

        Otherwise its steps would mix prefill with decode, and those are stock's.
        """
        body = {"prompt": inputs, "max_tokens": new_tokens, "temperature": 0, "ignore_eos": True}
        if probed := options.get("token_ids_logprob"):
            body |= {"logprobs": len(probed), "return_tokens_as_token_ids": True}
            # A verify cannot report chosen tokens, so it reports as many of the likeliest.
            body |= {} if self._speculates else {"logprobs": 1, "logprob_token_ids": probed}
        counts_steps = probed and self._speculates
        earlier = self._count("drafts") if counts_steps else 0
        self.post("pause?mode=keep&clear_cache=false", {})
        with ThreadPoolExecutor(1) as pool:
            reply = pool.submit(self.post, "v1/completions", body)
            time.sleep(ARRIVAL_S * (10 + len(inputs)))
            self._resumed = time.perf_counter()
            self.post("resume", {})
        choices = sorted(json.loads(reply.result())["choices"], key=lambda each: each["index"])
        verifies = (self._count("drafts") - earlier) / len(inputs) if counts_steps else 0
        named = None if self._speculates else [f"token_id:{token}" for token in probed or ()]
        return [_as_sglangs(choice["logprobs"], named, verifies) for choice in choices if probed]


def _cache_bytes(args: argparse.Namespace, config: Config, batch: int, tokens: int) -> int:
    layers = config["num_hidden_layers"] + args.speculate
    dense_bytes = DSA_TOKEN_BYTES if args.model in DSA else TOKEN_BYTES
    size = layers * batch * tokens * (V4_TOKEN_BYTES if args.heads else dense_bytes)
    if "linear_num_key_heads" in config:
        size += layers * batch * STATE_BYTES * (DRAFT_TOKENS if args.speculate else 1)
    return max(MIN_CACHE_BYTES, size) + layers * V4_PREFILL_BYTES * bool(args.heads)


def _as_sglangs(steps: dict[str, Any], probed: list[str] | None, verifies: float) -> dict[str, Any]:
    return {
        "output_token_logprobs": [*zip(steps["token_logprobs"], steps["tokens"], strict=True)],
        "output_token_ids_logprobs": [
            [(top[token], token) for token in probed or top] for top in steps["top_logprobs"]
        ],
        "spec_verify_ct": verifies,
    }
