# Builds a wheel for each system, and tests it there. This workflow has not run yet.
name: wheels

on:
  workflow_dispatch:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-22.04, windows-2022, macos-14] # Windows' image has MinGW-w64's gcc on PATH.
    runs-on: ${{ matrix.os }}
    timeout-minutes: 40
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m pip wheel --no-deps --wheel-dir dist .
      - run: >-
          python -m pip install -c constraints.txt -c requirements-test.txt
          "$(echo dist/*.whl)[serve,peers]" pytest pytest-timeout
      # Only the wheel is left to import.
      - run: rm -r src && python -m pytest tests/system
        env:
          POTLUCK_TEST_COMMANDS: "1"
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.os }}
          path: dist/*.whl
