name: Pull request

on:
  pull_request:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: pull-request-${{ github.ref }}
  cancel-in-progress: true

env:
  REQUIRE_ALL_TOOLS: "1"

jobs:
  wheel:
    uses: ./.github/workflows/wheel.yml

  matrix:
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    outputs:
      lanes: ${{ steps.read.outputs.lanes }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - id: read
        run: |
          lanes=$(make matrix)
          echo "lanes=$lanes" >> "$GITHUB_OUTPUT"

  lane:
    needs: [wheel, matrix]
    strategy:
      fail-fast: false
      matrix:
        vllm: ${{ fromJSON(needs.matrix.outputs.lanes) }}
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: actions/download-artifact@v7
        with:
          name: dist-x86_64
          path: dist/
      - name: Make room for the environments, of about 10 GB each
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup /opt/hostedtoolcache/CodeQL
      - name: Allow the user namespaces that the tests of Mooncake and Ray run in
        run: sudo sysctl --ignore --write kernel.apparmor_restrict_unprivileged_userns=0
      - run: make system-tools
      - run: make test WHEEL="$(echo dist/*.whl)"
        env:
          VLLM: ${{ matrix.vllm }}

  source:
    name: lint, quick tests, packaging and architectures
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # the test of a rolling upgrade builds the previous release
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - name: Make room for the environments, of about 10 GB each
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup /opt/hostedtoolcache/CodeQL
      - name: Allow the user namespaces that the tests of Mooncake and Ray run in
        run: sudo sysctl --ignore --write kernel.apparmor_restrict_unprivileged_userns=0
      - run: make system-tools
      - run: make lint
      - run: make test-quick
      - run: make test PYTEST_ARGS="-m packaging"
      - run: make test-install
      - run: make test-models

  accelerator:
    name: install and test ${{ matrix.name }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: Ascend, device: npu }
          - { name: Ascend on the oldest vLLM, device: npu, lane: VLLM=oldest }
          - { name: Gaudi, device: hpu }
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Make room for the environment
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup /opt/hostedtoolcache/CodeQL
      - name: Allow the user namespaces that the tests of Mooncake run in
        run: sudo sysctl --ignore --write kernel.apparmor_restrict_unprivileged_userns=0
      - run: make system-tools
      - if: matrix.device == 'npu'
        run: make test-npu ${{ matrix.lane }}
      - if: matrix.device == 'hpu'
        run: make test-hpu
