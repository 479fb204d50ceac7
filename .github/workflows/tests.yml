name: tests
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
env:
  ORT_DISABLE_TELEMETRY: "1"
jobs:
  linux:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: { python-version: "3.11" }
      - run: .ci/run

  # The tests that build C plugins or send POSIX signals skip themselves or are left out here.
  elsewhere:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: macos-latest, python: "3.13", extras: dev }
          - { os: macos-latest, python: "3.12", extras: "dev,metal" }
          - { os: ubuntu-latest, python: "3.12", extras: "dev,metal" }
          - { os: windows-latest, python: "3.12", extras: dev }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install --editable ".[${{ matrix.extras }}]"
      - run: xrt doctor
      - run: python -m pytest --numprocesses 2 --dist loadfile tests/checks tests/export tests/quantised tests/test_sources.py

  platforms:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: { python-version: "3.11" }
      - run: python -m pip install uv
      - run: python -m scripts.platforms resolve lowest
