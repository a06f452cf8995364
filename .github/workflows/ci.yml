name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  whole:
    name: Lint and every test
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - name: Install cross compilers, emulators and OpenCL
        run: |
          sudo apt-get update -qq
          sudo apt-get install -qq --no-install-recommends \
            qemu-user g++ gcc-aarch64-linux-gnu libc6-dev-arm64-cross pocl-opencl-icd
      - run: make lint
      - run: make test

  wheel:
    name: The wheel on ${{ matrix.system }}, Python ${{ matrix.python }}
    runs-on: ${{ matrix.system }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-24.04-arm, windows-2025, macos-15]
        python: ["3.11", "3.13"]
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install ".[check,llm]" pytest hypothesis onnxscript scipy
      - run: python -m pytest -q "@.ci/portable-tests"
