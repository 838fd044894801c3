# Two images with the same binary. From the repository's root:
#
#   docker build --file deploy/Dockerfile --tag skein:0.1.0 .                       the CPU, and AMD and Intel cards
#   docker build --file deploy/Dockerfile --tag skein:0.1.0-cuda --target cuda .    NVIDIA cards
#
# Both run as user 65532, and write only under /var/cache/skein, /var/lib/skein and /tmp.

ARG RUST_IMAGE=docker.io/library/rust:1.95-slim-trixie
ARG PYTHON_IMAGE=docker.io/library/python:3.13-slim-trixie
ARG BASE_IMAGE=docker.io/library/debian:trixie-slim

FROM ${RUST_IMAGE} AS build
# `debug` builds quickly, and is for testing this file.
ARG PROFILE=release
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/src/target \
    cargo build --locked --package rwkv-skein $([ "$PROFILE" = debug ] || echo --release) \
    && install --strip "target/$PROFILE/skein" /skein

# The three libraries that Skein loads, from NVIDIA's own wheels. CUDA's runtime image has a gigabyte of others.
FROM ${PYTHON_IMAGE} AS nvidia
RUN python3 -m pip install --no-cache-dir --no-deps --target /wheels \
        nvidia-cuda-nvrtc-cu12==12.9.86 nvidia-cublas-cu12==12.9.1.4 \
    && mkdir -p /cuda/lib64 \
    && cd /wheels/nvidia \
    && mv cuda_nvrtc/lib/libnvrtc.so.12 cuda_nvrtc/lib/libnvrtc-builtins.so.12.9 cublas/lib/libcublasLt.so.12 /cuda/lib64 \
    && find /wheels -iname 'licen[sc]e*' -type f -exec cat {} + > /cuda/LICENSE

FROM ${BASE_IMAGE} AS base
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 65532 --user-group --no-log-init --home-dir /var/lib/skein --shell /usr/sbin/nologin skein \
    && install --directory --owner skein --group skein /var/cache/skein /var/lib/skein
COPY LICENSE /usr/share/doc/skein/LICENSE
ENV XDG_CACHE_HOME=/var/cache/skein HF_HOME=/var/cache/skein/huggingface
LABEL org.opencontainers.image.title=Skein org.opencontainers.image.licenses=Apache-2.0
EXPOSE 7450
ENTRYPOINT ["skein"]
CMD ["--help"]

FROM base AS cuda
COPY --from=nvidia /cuda /usr/local/cuda
COPY --from=build /skein /usr/local/bin/skein
# The container runtime brings the driver. Some put it in /usr/local/nvidia.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/cuda/lib64
USER 65532:65532

FROM base AS cpu
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libvulkan1 mesa-vulkan-drivers \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /skein /usr/local/bin/skein
USER 65532:65532
