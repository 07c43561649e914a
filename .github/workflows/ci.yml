name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        script:
          - XPU_TEST_THOROUGH=1 .ci/run
          - XPU_TEST_THOROUGH=1 ci/drivers debian
          - XPU_TEST_THOROUGH=1 ci/drivers intel
          - ci/install
          - ci/minimums
          - ci/newest
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # ci/install clones the checkout
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: ${{ matrix.script }}
        env:
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu # torch without CUDA's libraries
