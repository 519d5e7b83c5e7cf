"""SGLang's common options that change no route. Without SGLang, any other is "cannot tell"."""

from sglang_wavefill.engines.common.args import nargs_of

HARMLESS_OPTIONS = nargs_of(
    switches="""
    --allow-auto-truncate --disable-custom-all-reduce --disable-flashinfer-autotune
    --disable-overlap-schedule --disable-prefill-cuda-graph --disable-radix-cache
    --disable-shared-experts-fusion --enable-cache-report --enable-dp-lm-head --enable-eplb
    --enable-hierarchical-cache --enable-lora --enable-memory-saver --enable-metrics
    --enable-metrics-for-all-schedulers --enable-mixed-chunk --enable-multimodal --enable-nccl-nvls
    --enable-p2p-check --enable-symm-mem --enable-torch-compile --enable-trace --log-requests
    --skip-server-warmup --skip-tokenizer-init --sleep-on-idle --trust-remote-code
    """,
    valued="""
    --admin-api-key --base-gpu-id --chat-template --chunked-prefill-size --completion-template
    --cpu-offload-gb --crash-dump-folder --decode-log-interval --deepep-config --deepep-mode
    --disaggregation-bootstrap-port --disaggregation-ib-device --disaggregation-transfer-backend
    --dist-init-addr --dist-timeout --download-dir --ep --ep-num-redundant-experts --ep-size
    --expert-parallel-size --fp4-gemm-backend --fp8-gemm-backend --gpu-id-step --grammar-backend
    --hicache-io-backend --hicache-mem-layout --hicache-ratio --hicache-size
    --hicache-storage-backend --hicache-write-policy --kv-events-config --load-balance-method
    --load-format --log-level --log-level-http --log-requests-level --lora-backend
    --mamba-full-memory-ratio --mamba-ssm-dtype --max-lora-rank --max-loras-per-batch
    --max-mamba-cache-size --max-prefill-tokens --max-queued-requests --max-total-tokens
    --mem-fraction-static --mm-attention-backend --model-loader-extra-config --moe-a2a-backend
    --moe-dense-tp-size --moe-runner-backend --nccl-port --nnodes --node-rank --otlp-traces-endpoint
    --page-size --pipeline-parallel-size --pp-size --quantization --random-seed --reasoning-parser
    --sampling-backend --sampling-defaults --schedule-conservativeness --schedule-policy
    --served-model-name --speculative-draft-model-path --speculative-draft-model-quantization
    --speculative-moe-runner-backend --ssl-ca-certs --ssl-keyfile --stream-interval
    --swa-full-tokens-ratio --tokenizer-mode --tokenizer-path --tokenizer-worker-num
    --tool-call-parser --watchdog-timeout
    """,
    lists="--lora-paths --lora-target-modules --numa-node",
)
