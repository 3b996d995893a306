# Lints, tests, and builds the wheels and the sdist. It publishes nothing.
name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

defaults:
  run:
    shell: bash

env:
  # Fixed, because each release brings new lints. The sdist is built with the oldest that must work.
  RUST: "1.95.0"
  OLDEST_RUST: "1.94.0"
  HF_HUB_DISABLE_TELEMETRY: "1"

jobs:
  lint:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install Rust
        run: |
          rustup toolchain install "$RUST" --profile minimal --component clippy,rustfmt
          rustup default "$RUST"
      - run: scripts/setup dev,docs,server,ray
      - run: scripts/lint
      - name: Type-check the package for the other systems
        run: |
          .venv/bin/mypy --platform win32 python
          .venv/bin/mypy --platform darwin python

  rust:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, windows-2025]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install Rust
        run: |
          rustup toolchain install "$RUST" --profile minimal --component clippy
          rustup default "$RUST"
      - name: Keep Arm from passing on the scalar kernels alone
        if: runner.arch == 'ARM64'
        run: echo RUSHLIGHT_EXPECTED_KERNELS=neon >> "$GITHUB_ENV"
      - run: cargo clippy --locked --workspace --all-targets -- -D warnings
      - run: cargo test --locked --workspace --exclude rushlight-bindings

  wheel:
    name: wheel (${{ matrix.target }})
    strategy:
      fail-fast: false
      matrix:
        # One abi3 wheel serves every Python from 3.11 on, so the rows differ in that too.
        include:
          - runner: ubuntu-24.04
            target: x86_64-unknown-linux-gnu
            python: "3.11"
            ray: true
          - runner: ubuntu-24.04-arm
            target: aarch64-unknown-linux-gnu
            python: "3.13"
          - runner: macos-15
            target: aarch64-apple-darwin
            python: "3.13"
          - runner: windows-2025
            target: x86_64-pc-windows-msvc
            python: "3.12"
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - uses: PyO3/maturin-action@v1
        with:
          target: ${{ matrix.target }}
          args: --release --locked --strip --out dist
          manylinux: "2_28"
          rust-toolchain: ${{ env.RUST }}
      - uses: actions/upload-artifact@v6
        with:
          name: wheel-${{ matrix.target }}
          path: dist/*.whl
          if-no-files-found: error
      - name: Make an empty environment
        run: |
          python -m venv "$RUNNER_TEMP/fresh"
          if [ "$RUNNER_OS" = Windows ]; then bin='\fresh\Scripts'; else bin=/fresh/bin; fi
          echo "$RUNNER_TEMP$bin" >> "$GITHUB_PATH"
      - name: Run the wheel without extras
        run: |
          python -m pip install dist/*.whl
          rushlight doctor --device cpu
      - name: Test the wheel
        env:
          EXTRAS: ${{ matrix.ray && 'dev,server,ray' || 'dev,server' }}
          PYTEST_ADDOPTS: >-
            ${{ !matrix.ray && '--ignore=tests/ray_apps/test_ray.py' || '' }}
            ${{ runner.os == 'macOS' && '-k "not metal"' || '' }}
        run: |
          python -m pip install "$(echo dist/*.whl)[$EXTRAS]"
          python -m pytest
      # Apart from the rest, because a hosted runner's GPU is virtual and may lack what candle needs.
      # The doctor fails if there is none, where the tests would only leave it out.
      - name: Test Metal
        if: ${{ !cancelled() && runner.os == 'macOS' }}
        run: |
          rushlight doctor --device metal
          python -m pytest -k metal

  sdist:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install Rust
        run: |
          rustup toolchain install "$OLDEST_RUST" --profile minimal
          rustup default "$OLDEST_RUST"
      - run: pipx run --spec "maturin>=1.9.4,<2" maturin sdist --out dist
      - uses: actions/upload-artifact@v6
        with:
          name: sdist
          path: dist/*.tar.gz
          if-no-files-found: error
      - name: Build and run it in an empty environment
        run: |
          python -m venv "$RUNNER_TEMP/fresh"
          "$RUNNER_TEMP/fresh/bin/pip" install dist/*.tar.gz
          "$RUNNER_TEMP/fresh/bin/rushlight" doctor
