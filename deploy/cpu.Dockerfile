# The CPU image. docs/deployment.md says how to build and run it.

ARG BASE=docker.io/library/debian:bookworm-slim
ARG MICROMAMBA=docker.io/mambaorg/micromamba:2

FROM ${MICROMAMBA} AS micromamba

FROM ${BASE} AS build
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates g++ make python3-venv \
    && rm -rf /var/lib/apt/lists/*
COPY --from=micromamba /bin/micromamba /usr/local/bin/
WORKDIR /source
COPY . .
ARG RELEASE
# Without micromamba's torch, the install would go on with the one for CUDA, which is far larger.
RUN make install PREFIX=/opt/vllm PACKAGE='.[audio,mooncake]' ${RELEASE:+"VLLM=$RELEASE"} \
    && test -d /opt/vllm/conda-meta

FROM ${BASE}
# Mooncake links to the three libraries.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates libcurl4 libibverbs1 libnuma1 \
    && rm -rf /var/lib/apt/lists/* \
    && install -d -m 1777 /cache
COPY --from=build /opt/vllm /opt/vllm
# A pod may run as any uid. Every cache lives under HOME, which all of them can write, and torch
# takes the user's name from USER when the uid has none.
ENV PATH=/opt/vllm/bin:$PATH HOME=/cache USER=vllm
USER 10001:10001
WORKDIR /cache
EXPOSE 8000
ENTRYPOINT ["vllm", "serve"]
