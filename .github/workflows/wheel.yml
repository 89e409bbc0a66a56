name: Wheel

on:
  workflow_call:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      matrix:
        include:
          - { machine: x86_64, runner: ubuntu-24.04 }
          - { machine: aarch64, runner: ubuntu-24.04-arm }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make manylinux
      - if: matrix.machine == 'x86_64'
        run: make sdist
      - uses: actions/upload-artifact@v6
        with:
          name: dist-${{ matrix.machine }}
          path: dist/
          if-no-files-found: error
