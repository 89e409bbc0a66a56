# The Ascend image, for Atlas A2. docs/deployment.md says how to build it for other chips.

ARG BASE=quay.io/ascend/cann:9.1.0-910b-ubuntu22.04-py3.12

FROM ${BASE}
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*
ARG PIP_NO_CACHE_DIR=1
ARG UV_NO_CACHE=1
# The base image has CANN, but no torch.
ARG STACK="torch==2.13.0 torch-npu==2.13.0 torchvision==0.28.0"
# hadolint ignore=SC2086
RUN python -m pip install uv \
    && python -m uv pip install --torch-backend cpu $STACK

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
# The second script is NNAL's. With exec, the server itself gets SIGTERM.
ENTRYPOINT ["bash", "-c", "source /usr/local/Ascend/ascend-toolkit/set_env.sh && source /usr/local/Ascend/nnal/atb/set_env.sh && exec vllm serve \"$@\"", "vllm"]
