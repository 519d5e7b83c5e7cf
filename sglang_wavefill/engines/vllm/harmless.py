"""vLLM's common options that change no route. Without vLLM, any other is "cannot tell"."""

from sglang_wavefill.engines.common.args import nargs_of

HARMLESS_OPTIONS = nargs_of(
    switches="""
    --async-scheduling --data-parallel-hybrid-lb --disable-custom-all-reduce --disable-log-stats
    --disable-uvicorn-access-log --enable-auto-tool-choice --enable-chunked-prefill --enable-eplb
    --enable-expert-parallel --enable-log-requests --enable-lora --enable-prefix-caching
    --enable-prompt-tokens-details --enable-sleep-mode --headless --no-async-scheduling
    --no-enable-chunked-prefill --no-enable-flashinfer-autotune --no-enable-log-requests
    --no-enable-prefix-caching --skip-tokenizer-init --trust-remote-code -ep
    """,
    valued="""
    --all2all-backend --allowed-local-media-path --allowed-origins --api-server-count --block-size
    --chat-template --chat-template-content-format --cpu-offload-gb --data-parallel-address
    --data-parallel-backend --data-parallel-rank --data-parallel-rpc-port --data-parallel-size
    --data-parallel-size-local --data-parallel-start-rank --default-chat-template-kwargs
    --distributed-executor-backend --download-dir --eplb-config --generation-config
    --gpu-memory-utilization --hf-token --kv-cache-memory-bytes --kv-events-config
    --kv-transfer-config --limit-mm-per-prompt --load-format --mamba-ssm-cache-dtype --master-addr
    --master-port --max-logprobs --max-lora-rank --max-loras --max-num-batched-tokens
    --mm-encoder-tp-mode --mm-processor-cache-gb --mm-processor-cache-type --mm-processor-kwargs
    --model-loader-extra-config --moe-backend --nnodes --node-rank --otlp-traces-endpoint
    --override-generation-config --pipeline-parallel-size --quantization --reasoning-parser
    --root-path --scheduling-policy --seed --ssl-ca-certs --ssl-keyfile --stream-interval
    --structured-outputs-config --tokenizer --tokenizer-mode --tool-call-parser --uvicorn-log-level
    -asc -dp -dpl -pp -q
    """,
    lists="--lora-modules --served-model-name",
)
