# SGLang's image with wavefill in it. This project has not built it.
# Build it in a folder that holds wavefill's wheel:
#   docker build -f configs/docker/sglang.Dockerfile -t sglang-wavefill .
ARG SGLANG_VERSION=0.5.17
FROM lmsysorg/sglang:v${SGLANG_VERSION}

COPY sglang_wavefill-*.whl /tmp/wheels/
RUN python3 -m pip install --no-cache-dir /tmp/wheels/*.whl

# The first start compiles our kernels and times them against stock. Run the container with
# `-v wavefill-cache:/var/cache/wavefill`, so that the next one finds the results.
ENV SGLANG_WAVEFILL_CACHE_DIR=/var/cache/wavefill TRITON_CACHE_DIR=/var/cache/wavefill/triton
VOLUME /var/cache/wavefill
