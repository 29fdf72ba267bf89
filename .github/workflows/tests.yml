name: tests

on: [push, pull_request]

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run
        env:
          # The simulated GPU needs torch's CPU build. Set this repository variable to an index that has it.
          PIP_EXTRA_INDEX_URL: ${{ vars.TORCH_CPU_INDEX }}

  versions:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.10", torch: "2.8.0" }
          - { python: "3.13", torch: "2.16.0" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: make test PYTHON=python TORCH=${{ matrix.torch }}
