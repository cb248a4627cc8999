# Builds and tests every wheel in matrix.yaml, and leaves them in the artifact `dist`.
# The jobs come from `wheelmill plan`, so no CUDA, Python or torch version is listed here.
name: Build

on:
  push:
    branches: [main]
    tags: ["**", "!v*", "!nightly*"]  # for a release's tag, release.yml calls this workflow
  pull_request:
  merge_group:
  workflow_dispatch:
  workflow_call:
    inputs:
      release:
        description: Build only what the release's destinations lack, and use no cache
        type: boolean
        default: false
      ref:
        description: The tag to take the sources from. The matrix stays this commit's
        type: string
        default: ""
      nightly:
        description: Give the wheels a nightly's version
        type: boolean
        default: false

permissions:
  contents: read
  pages: read  # to learn the index's address

concurrency:
  # The prefix keeps this group apart from that of a workflow that calls this one.
  group: wheels-${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.ref_type != 'tag' && !inputs.release }}

env:
  REF: ${{ inputs.ref }}
  RELEASE: ${{ inputs.release && 'yes' || '' }}
  NIGHTLY: ${{ inputs.nightly && 'yes' || '' }}

defaults:
  run:
    shell: bash

jobs:
  plan:
    name: plan
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    outputs:
      cells: ${{ steps.plan.outputs.cells }}
      tests: ${{ steps.plan.outputs.tests }}
      gpu: ${{ steps.plan.outputs.gpu }}
      source: ${{ steps.plan.outputs.source }}
      runners: >-
        {"linux-x86_64": "ubuntu-24.04", "linux-aarch64": "ubuntu-24.04-arm",
        "windows-amd64": "windows-latest", "macos": "macos-latest"}
    steps:
      - &checkout
        uses: actions/checkout@v7
        with:
          fetch-depth: 0  # a version may come from tags
          submodules: recursive
          persist-credentials: false
      - &python
        uses: actions/setup-python@v6
        with:
          python-version: "3.12"  # runs nox and wheelmill
      - &nox
        name: Install nox
        run: python -m pip install "nox[uv]"
      - name: Plan
        id: plan
        # A fork's code must not run on the Windows runner, so its cells and their tests go.
        run: >-
          nox -s plan -- --json --ref "$REF" ${RELEASE:+--for-release --missing} ${NIGHTLY:+--nightly}
          | jq --argjson fork "$IS_FROM_FORK"
          '[.cells[] | select($fork and .system == "windows-amd64").name] as $gone
          | .cells |= map(select(.name | IN($gone[]) | not))
          | .tests |= map(select(.cell | IN($gone[]) | not))'
          | jq --raw-output '"cells=\(.cells)", "tests=\(.tests | map(.pythons |= join("\n")))",
          "source=\(.sdists != [] or any(.variants[]; .kind == "pure"))",
          "gpu=\(any(.cells[]; .cuda != "cpu"))"'
          >> "$GITHUB_OUTPUT"
        env:
          GH_TOKEN: &token ${{ inputs.release && github.token || '' }}  # to read what is published
          IS_FROM_FORK: >-
            ${{ github.event_name == 'pull_request'
            && github.event.pull_request.head.repo.full_name != github.repository }}

  source:
    name: sdist and pure wheel
    needs: plan
    if: needs.plan.outputs.source == 'true'
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - *checkout
      - *python
      - *nox
      - name: Build
        run: >-
          nox -s build-pypi -- --variant pure
          --ref "$REF" ${RELEASE:+--for-release --missing} ${NIGHTLY:+--nightly}
        env:
          GH_TOKEN: *token
      - uses: actions/upload-artifact@v7
        with:
          name: part-source
          path: dist
          include-hidden-files: true
          if-no-files-found: error
          overwrite: true

  build:
    name: build ${{ matrix.name }}
    needs: plan
    if: needs.plan.outputs.cells != '[]'
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.cells) }}
    # Windows builds with an installed CUDA toolkit, which hosted runners lack.
    # Whatever a fork's own plan says, its pull request gets a hosted one.
    runs-on: >-
      ${{ matrix.system == 'windows-amd64'
      && (github.event_name != 'pull_request'
      || github.event.pull_request.head.repo.full_name == github.repository)
      && vars.WINDOWS_CUDA_RUNNER
      || fromJSON(needs.plan.outputs.runners)[matrix.system] }}
    timeout-minutes: 180
    env:
      SESSION: ${{ matrix.session }}
      PLATFORM: ${{ matrix.platform }}
      TORCH: ${{ matrix.torch }}
      SCCACHE_CACHE_SIZE: 1G
    steps:
      - *checkout
      - *python
      - *nox
      # A release compiles from nothing, so that no earlier run can have tampered with it.
      - name: Keep compiled objects between runs
        if: runner.os == 'Linux' && github.ref_type != 'tag' && !inputs.release
        uses: actions/cache@v6  # zizmor: ignore[cache-poisoning] off for releases
        with:
          path: ~/.cache/wheelmill/sccache
          key: sccache-${{ matrix.name }}-${{ github.sha }}
          restore-keys: sccache-${{ matrix.name }}-
      # --all adds PyPI's wheel to the cell that has compiled its code anyway.
      - name: Build
        run: >-
          nox -s "$SESSION" -- --all --platform "$PLATFORM" --torch "$TORCH"
          --ref "$REF" ${RELEASE:+--for-release --missing} ${NIGHTLY:+--nightly}
        env:
          GH_TOKEN: *token
      - uses: actions/upload-artifact@v7
        with:
          name: part-${{ matrix.name }}
          path: |
            dist
            !dist/*.tar.gz
            !dist/*-any.whl
          include-hidden-files: true
          if-no-files-found: error
          overwrite: true
      - &logs
        name: Keep the logs
        if: failure() && runner.os == 'Linux'
        uses: actions/upload-artifact@v7
        with:
          name: logs-${{ matrix.name }}
          path: ~/.cache/wheelmill/logs
          overwrite: true

  test:
    name: test ${{ matrix.name }}
    needs: [plan, source, build]
    # One failed cell does not keep the others from their tests.
    if: ${{ !cancelled() && needs.plan.result == 'success' && needs.plan.outputs.tests != '[]' }}
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.tests) }}
    runs-on: ${{ fromJSON(needs.plan.outputs.runners)[matrix.system] }}
    timeout-minutes: 60
    env:
      TORCH: ${{ matrix.torch }}
    steps:
      - *checkout
      - name: Install the Pythons to test with, which wheelmill does by itself on Linux
        if: runner.os != 'Linux' && matrix.pythons
        uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.pythons }}
      - *python
      - *nox
      - name: Install qemu
        if: matrix.emulated
        run: sudo apt-get update && sudo apt-get install --yes qemu-user-static
      - uses: actions/download-artifact@v8
        with:
          name: part-${{ matrix.cell }}
          path: dist
      - name: Test
        run: nox -s test-wheels -- --torch "$TORCH" --ref "$REF"
      - uses: actions/upload-artifact@v7
        with:
          name: part-${{ matrix.name }}
          path: &evidence |
            dist
            !dist/*.tar.gz
            !dist/*.whl
          include-hidden-files: true
          if-no-files-found: error
          overwrite: true
      - *logs

  gpu:
    name: test on a GPU
    needs: [plan, test]
    # Not for pull requests: they would run anyone's code on that machine.
    if: >-
      !cancelled() && needs.test.result == 'success' && needs.plan.outputs.gpu == 'true'
      && vars.GPU_RUNNER && github.event_name != 'pull_request'
    runs-on: ${{ vars.GPU_RUNNER }}
    timeout-minutes: 120
    steps:
      - *checkout
      - *python
      - *nox
      - &download
        uses: actions/download-artifact@v8
        with:
          pattern: part-*
          path: ${{ runner.temp }}/parts
      # Not merge-multiple: it corrupts a file that two artifacts hold, as some evidence is.
      - &merge
        name: Merge the parts
        run: |
          mkdir -p dist/.evidence && touch dist/.evidence/.keep  # an artifact cannot be empty
          # A lone artifact gets no folder of its own.
          for evidence in "$RUNNER_TEMP"/parts/{,*/}.evidence; do
            if [ -d "$evidence" ]; then cp -R "$evidence/../." dist; fi
          done
      - name: Test
        run: nox -s test-wheels -- --require-gpu --ref "$REF"
      - uses: actions/upload-artifact@v7
        with:
          name: part-gpu
          path: *evidence
          include-hidden-files: true
          if-no-files-found: error
          overwrite: true

  collect:
    name: collect
    needs: [plan, source, build, test, gpu]
    # It fails rather than being skipped, as a skipped job would satisfy a required check.
    if: ${{ !cancelled() }}
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - name: Refuse an incomplete set
        if: >-
          needs.plan.result != 'success'
          || needs.source.result != 'success' && needs.plan.outputs.source == 'true'
          || needs.build.result != 'success' && needs.plan.outputs.cells != '[]'
          || needs.test.result != 'success' && needs.plan.outputs.tests != '[]'
          || needs.gpu.result != 'success' && needs.gpu.result != 'skipped'
        run: echo "::error::A build or test did not pass. Rerun the failed jobs." && exit 1
      - name: Say that no wheel ran on a GPU
        if: >-
          needs.gpu.result == 'skipped' && needs.plan.outputs.gpu == 'true'
          && github.event_name != 'pull_request'
        run: echo "::notice::No wheel ran on a GPU. The variable GPU_RUNNER names a runner for that."
      - *download
      - *merge
      - uses: actions/upload-artifact@v7
        with:
          name: dist
          path: dist
          include-hidden-files: true
          if-no-files-found: error
          overwrite: true
