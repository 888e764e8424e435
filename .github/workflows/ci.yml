name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    container:
      image: python:${{ matrix.python }}-bookworm
      # --init reaps the orphans that the tests of killed ranks wait for, Chromium needs more than Docker's 64 MB of
      # /dev/shm, and without --privileged the tests of several hosts get no network namespaces.
      options: --init --shm-size 1g --privileged
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu # PyPI's PyTorch brings several GB of CUDA libraries
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12"]
    steps:
      - uses: actions/checkout@v5
      - uses: actions/cache@v5
        with:
          path: ~/.cache/huggingface
          key: models-${{ hashFiles('tests/support/families.py') }}
      - run: .ci/run
