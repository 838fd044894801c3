name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    # .ci/run installs Debian's packages, as root.
    container: rust:1.95-bookworm
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - uses: Swatinem/rust-cache@v2
      - run: apt-get update && apt-get install --yes python3-venv
      - run: .ci/run

  # The tests that need no signals, terminal or other servers.
  desktop:
    strategy:
      fail-fast: false
      matrix:
        runner: [windows-2025, macos-15]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    defaults:
      run: { shell: bash }
    steps:
      # The fixtures must keep their line endings.
      - run: git config --global core.autocrlf false
      - uses: actions/checkout@v4
      - run: rustup default 1.95
      - uses: Swatinem/rust-cache@v2
      - run: cargo test --locked --lib -- --skip 'cuda::'
      - run: |
          cargo test --locked --test system -- conformance:: formats::templates:: generation:: sampling::
