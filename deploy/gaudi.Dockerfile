# The Gaudi image. docs/deployment.md says how to build it for another release of Intel's software.

ARG BASE=vault.habana.ai/gaudi-docker/1.24.1/ubuntu24.04/habanalabs/pytorch-installer-2.11.0:latest

FROM ${BASE}
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ python-is-python3 \
    && rm -rf /var/lib/apt/lists/*
ARG PIP_NO_CACHE_DIR=1
ARG UV_NO_CACHE=1
# Intel's torch is in the system's Python, which Ubuntu guards against installers.
ARG PIP_BREAK_SYSTEM_PACKAGES=1
ARG UV_BREAK_SYSTEM_PACKAGES=1

WORKDIR /source
COPY . .
ARG RELEASE
ARG UV_CONSTRAINT=/tmp/release.txt
RUN echo "vllm${RELEASE:+==$RELEASE}" > "$UV_CONSTRAINT"
RUN python -m pip install uv \
    && python -m uv pip install --excludes install/excludes.txt .

# In /source, Python would find the source before the installed package.
WORKDIR /root
EXPOSE 8000
ENTRYPOINT ["vllm", "serve"]
