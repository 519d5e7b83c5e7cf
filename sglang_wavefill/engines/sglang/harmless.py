"""SGLang's common options that change no route. Without SGLang, any other is "cannot tell"."""

HARMLESS_OPTIONS = frozenset(
    """
    --admin-api-key --allow-auto-truncate --base-gpu-id --chat-template --chunked-prefill-size
    --completion-template --cpu-offload-gb --crash-dump-folder --decode-log-interval --deepep-config
    --deepep-mode --disable-custom-all-reduce --disable-flashinfer-autotune
    --disable-overlap-schedule --disable-prefill-cuda-graph --disable-radix-cache
    --disable-shared-experts-fusion --disaggregation-bootstrap-port --disaggregation-ib-device
    --disaggregation-transfer-backend --dist-init-addr --dist-timeout --download-dir
    --enable-cache-report --enable-dp-lm-head --enable-eplb --enable-hierarchical-cache
    --enable-lora --enable-memory-saver --enable-metrics --enable-metrics-for-all-schedulers
    --enable-mixed-chunk --enable-multimodal --enable-nccl-nvls --enable-p2p-check
    --enable-symm-mem --enable-torch-compile --enable-trace --ep --ep-num-redundant-experts
    --ep-size --expert-parallel-size --fp4-gemm-backend --fp8-gemm-backend --gpu-id-step
    --grammar-backend --hicache-io-backend --hicache-mem-layout --hicache-ratio --hicache-size
    --hicache-storage-backend --hicache-write-policy --kv-events-config --load-balance-method
    --load-format --log-level --log-level-http --log-requests --log-requests-level --lora-backend
    --lora-paths --lora-target-modules --mamba-full-memory-ratio --mamba-ssm-dtype
    --max-lora-rank --max-loras-per-batch --max-mamba-cache-size --max-prefill-tokens
    --max-queued-requests --max-total-tokens --mem-fraction-static --mm-attention-backend
    --model-loader-extra-config --moe-a2a-backend --moe-dense-tp-size --moe-runner-backend
    --nccl-port --nnodes --node-rank --numa-node --otlp-traces-endpoint --page-size
    --pipeline-parallel-size --pp-size --quantization --random-seed --reasoning-parser
    --sampling-backend --sampling-defaults --schedule-conservativeness --schedule-policy
    --served-model-name --skip-server-warmup --skip-tokenizer-init --sleep-on-idle
    --speculative-draft-model-path --speculative-draft-model-quantization
    --speculative-moe-runner-backend --ssl-ca-certs --ssl-keyfile --stream-interval
    --swa-full-tokens-ratio --tokenizer-mode --tokenizer-path --tokenizer-worker-num
    --tool-call-parser --trust-remote-code --watchdog-timeout
    """.split()  # noqa: SIM905
)
