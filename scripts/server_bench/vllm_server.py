"""A local vLLM server with dummy weights, which answers in the form that SGLang's does."""

import argparse
import json
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar

from models import Config
from server import Server

MIN_CACHE_BYTES = 3 << 30
# For each layer. No dense model here takes more than Llama, and this leaves it a margin.
V4_TOKEN_BYTES, TOKEN_BYTES = 1_024, 4_608
PREFILL_CHUNK = 8_192
# V4's compressors keep about 7 KB for each token of a prefill. With less, they evict the prompts.
V4_PREFILL_BYTES = 6 * PREFILL_CHUNK * 7_168
RATES_IN_A_RUN, UNTIMED_TOKENS = 2, 16
ARRIVAL_S = 0.01


class VllmServer(Server):
    VARIABLES: ClassVar[dict[str, str]] = {"VLLM_SERVER_DEV_MODE": "1"}  # For /pause.
    READY = ("Application startup complete",)

    def _command(
        self, args: argparse.Namespace, config: Config, batch: int, tokens: int,
        graphs: Sequence[int],
    ) -> list[str]:  # fmt: skip
        token_bytes = config["num_hidden_layers"] * (V4_TOKEN_BYTES if args.heads else TOKEN_BYTES)
        cache_bytes = max(MIN_CACHE_BYTES, batch * tokens * token_bytes)
        if args.heads:
            cache_bytes += config["num_hidden_layers"] * V4_PREFILL_BYTES
        self.flags = "--attention-backend CUSTOM " * self.ours + (
            f"--load-format dummy --skip-tokenizer-init --max-model-len {args.context_limit} "
            f"--max-num-seqs {batch} --kv-cache-memory-bytes {cache_bytes} "
            f"--max-num-batched-tokens {PREFILL_CHUNK} "
            "--gpu-memory-utilization 0.1 -cc.mode=0 -cc.cudagraph_mode=FULL_DECODE_ONLY "
            f"--cudagraph-capture-sizes {' '.join(map(str, graphs))}"
        )
        if args.stock:
            kind = "mla_attention" if "kv_lora_rank" in config else "full_attention"
            self.flags += f" -ac.backend_per_kind.{kind}={args.stock}"
        if args.heads:
            self.flags += ' --kv-cache-dtype fp8 --hf-overrides {"expert_dtype":"fp8"}'
        address = ["--host", "127.0.0.1", "--port", str(self.port)]
        return ["vllm", "serve", str(self.log.parent), *address, *self.flags.split()]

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
        return [len(inputs) * new_tokens / seconds for seconds in spans]

    def generate(self, inputs: list[list[int]], new_tokens: int, **options: Any) -> list[Any]:
        """Generate, with vLLM paused until it has the whole batch.

        Otherwise its steps would mix prefill with decode, and those are stock's.
        """
        body = {"prompt": inputs, "max_tokens": new_tokens, "temperature": 0, "ignore_eos": True}
        if probed := options.get("token_ids_logprob"):
            body |= {"logprobs": 1, "logprob_token_ids": probed, "return_tokens_as_token_ids": True}
        self.post("pause?mode=keep&clear_cache=false", {})
        with ThreadPoolExecutor(1) as pool:
            reply = pool.submit(self.post, "v1/completions", body)
            time.sleep(ARRIVAL_S * (10 + len(inputs)))
            self._resumed = time.perf_counter()
            self.post("resume", {})
        choices = sorted(json.loads(reply.result())["choices"], key=lambda each: each["index"])
        return [_as_sglangs(choice["logprobs"], probed) for choice in choices if probed]


def _as_sglangs(steps: dict[str, Any], probed: Sequence[int]) -> dict[str, Any]:
    return {
        "output_token_logprobs": [*zip(steps["token_logprobs"], steps["tokens"], strict=True)],
        "output_token_ids_logprobs": [
            [(top[f"token_id:{token}"], token) for token in probed] for top in steps["top_logprobs"]
        ],
    }
