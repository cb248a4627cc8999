# Checks the code. build.yml builds and tests the wheels.
name: CI

on:
  push:
    branches: [main]
    tags: ["**"]
  pull_request:
  merge_group:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  nox:
    name: ${{ matrix.session }}
    strategy:
      fail-fast: false
      matrix:
        session: [lint, tests, integration]
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    env:
      SESSION: ${{ matrix.session }}
    steps:
      - &checkout
        uses: actions/checkout@v7
        with:
          persist-credentials: false
      - &python
        uses: actions/setup-python@v6
        with:
          python-version: "3.11"  # the oldest that wheelmill supports
      - &nox
        name: Install nox
        run: python -m pip install "nox[uv]"
      - name: Keep conda's downloads between runs
        if: matrix.session != 'lint'
        uses: actions/cache@v6  # zizmor: ignore[cache-poisoning] nothing here is published
        with:
          path: ~/.cache/wheelmill/downloads/packages
          key: downloads-${{ matrix.session }}-${{ hashFiles('wheelmill.lock') }}
      - name: Make room for torch
        if: matrix.session != 'lint'
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Install the programs that the slow tests drive
        if: matrix.session == 'integration'
        run: |
          sudo apt-get update
          sudo apt-get install --yes podman qemu-user-static redis-server runc
      - name: Run
        run: nox -s "$SESSION"

  quick:
    name: quick on ${{ matrix.runner }}
    strategy:
      fail-fast: false
      matrix:
        runner: [windows-latest, macos-latest]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    steps:
      - *checkout
      - *python
      - *nox
      - name: Run
        run: nox -s quick

  # All that wine cannot show: the real MSVC behind the locked nvcc, and a Mac's own tools.
  samples:
    name: build ${{ matrix.sample }} on ${{ matrix.runner }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - {runner: windows-latest, sample: win_setuptools}
          - {runner: windows-latest, sample: win_cmake}
          - {runner: macos-latest, sample: mac}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    defaults:
      run:
        shell: bash  # as in build.yml
    env:
      MATRIX: tools/tests/samples/${{ matrix.sample }}/matrix.yaml
    steps:
      - *checkout
      - *python
      - name: Install wheelmill
        run: python -m pip install .
      - name: Build and test
        run: |
          wheelmill build --all --matrix "$MATRIX"
          wheelmill test --matrix "$MATRIX"
        env:
          WHEELMILL_CACHE_DIR: ${{ runner.temp }}/mill
      - name: Keep the logs
        if: failure()
        uses: actions/upload-artifact@v7
        with:
          name: logs-${{ matrix.sample }}
          path: ${{ runner.temp }}/mill/logs
