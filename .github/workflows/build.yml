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
  # On Windows too, git checks out the bytes that Linux gets, however long their paths.
  GIT_CONFIG_COUNT: 3
  GIT_CONFIG_KEY_0: core.autocrlf
  GIT_CONFIG_VALUE_0: "false"
  GIT_CONFIG_KEY_1: core.eol
  GIT_CONFIG_VALUE_1: lf
  GIT_CONFIG_KEY_2: core.longpaths
  GIT_CONFIG_VALUE_2: "true"

defaults:
  run:
    shell: bash

jobs:
  plan:
    name: plan
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    outputs:
      shards: ${{ steps.plan.outputs.shards }}
      builds: ${{ steps.plan.outputs.builds }}
      tests: ${{ steps.plan.outputs.tests }}
      gpu: ${{ steps.plan.outputs.gpu }}
      source: ${{ steps.plan.outputs.source }}
      runners: >-
        {"linux-x86_64": "ubuntu-24.04", "linux-aarch64": "ubuntu-24.04-arm",
        "windows-amd64": "windows-latest", "macos": "macos-latest",
        "macos-arm64": "macos-latest", "macos-x86_64": "macos-26-intel"}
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
        run: |
          plan=$RUNNER_TEMP/plan.json
          nox -s plan -- --json --ref "$REF" ${RELEASE:+--for-release --missing} \
            ${NIGHTLY:+--nightly} ${IS_SAMPLED:+--pull-request} > "$plan"
          jq --raw-output '.jobs | "::notice::\(.notes[])", "::error::\(.error // empty)"' "$plan"
          jq --exit-status '.jobs.error == null' "$plan" > /dev/null
          # A fork's jobs get hosted runners, which allow 6 hours.
          jq --raw-output --argjson fork "$IS_FROM_FORK" '
            (.jobs | .shards[], .builds[] | select($fork and .timeout > 360))
              += {timeout: 360, time_limit: "330m"}
            | "shards=\(.jobs.shards)", "builds=\(.jobs.builds)", "tests=\(.jobs.tests)",
              "source=\(.sdists != [] or any(.variants[]; .kind == "pure"))",
              "gpu=\(any(.jobs.builds[]; .cuda != "cpu"))"' "$plan" >> "$GITHUB_OUTPUT"
        env:
          GH_TOKEN: &token ${{ inputs.release && github.token || '' }}  # to read what is published
          IS_SAMPLED: >-
            ${{ github.event_name == 'pull_request'
            && !contains(github.event.pull_request.labels.*.name, 'all-wheels') && 'yes' || '' }}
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

  shard:
    name: compile ${{ matrix.name }}
    needs: plan
    if: needs.plan.outputs.shards != '[]'
    continue-on-error: true  # the build job compiles whatever a shard has not
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.shards) }}
    # Whatever a fork's own plan says, its pull request gets a hosted runner.
    runs-on: &runner >-
      ${{ (github.event_name != 'pull_request'
      || github.event.pull_request.head.repo.full_name == github.repository)
      && (matrix.system == 'windows-amd64' && vars.WINDOWS_CUDA_RUNNER
      || join(matrix.runner) && matrix.runner)
      || fromJSON(needs.plan.outputs.runners)[matrix.system] }}
    timeout-minutes: ${{ matrix.timeout }}
    env: &choice
      SESSION: ${{ matrix.session }}
      WHEEL_PLATFORM: ${{ matrix.platform }}  # MSVC's tools would read PLATFORM
      TORCH: ${{ matrix.torch }}
      PACKAGES: ${{ matrix.packages }}
      PYTHONS: ${{ matrix.pythons }}
      SHARD: ${{ matrix.shard }}
      TIME_LIMIT: ${{ matrix.time_limit }}
      SCCACHE_CACHE_SIZE: 1G
    steps:
      - *checkout
      - *python
      - *nox
      # MSVC needs short paths, and uv needs one drive for its hard links. A runner of your own
      # keeps its usual cache, which outlasts the job.
      - &place
        name: Put the caches beside the checkout
        if: runner.os != 'Linux' && runner.environment == 'github-hosted'
        run: |
          echo "WHEELMILL_CACHE_DIR=$RUNNER_TEMP/mill" >> "$GITHUB_ENV"
          echo "UV_CACHE_DIR=$RUNNER_TEMP/uv" >> "$GITHUB_ENV"
      # A release compiles from nothing, so that no earlier run can have tampered with it.
      - &cache
        name: Keep compiled objects between runs
        if: >-
          (runner.os == 'Linux' || runner.os == 'Windows' && env.WHEELMILL_CACHE_DIR)
          && github.ref_type != 'tag' && !inputs.release
        uses: actions/cache@v6  # zizmor: ignore[cache-poisoning] off for releases
        with:
          path: ${{ env.WHEELMILL_CACHE_DIR || '~/.cache/wheelmill' }}/sccache
          key: sccache-${{ matrix.name }}-${{ github.sha }}
          restore-keys: sccache-${{ matrix.name }}-
      # With no token, only this run's artifacts can be seen. A pattern may match none.
      - &resume
        name: Take what an earlier attempt of this job compiled
        if: github.run_attempt != '1'
        continue-on-error: true
        uses: actions/download-artifact@v8
        with:
          pattern: objects-${{ matrix.name }}
          path: dist/.shards
      # --all adds PyPI's wheel to the job that has compiled its code anyway.
      - &build
        name: Build
        run: |
          if [ -n "$SHARD" ]; then part=(--shard "$SHARD"); else part=(--all); fi
          status=0
          nox -s "$SESSION" -- "${part[@]}" --platform "$WHEEL_PLATFORM" --torch "$TORCH" \
            --package "$PACKAGES" --python "$PYTHONS" --time-limit "$TIME_LIMIT" \
            --ref "$REF" ${RELEASE:+--for-release --missing} ${NIGHTLY:+--nightly} || status=$?
          case $status-$RUNNER_OS in
            3-macOS) echo "::error::Out of time. Raise ci.timeout in the matrix." ;;
            3-*) echo "::error::Out of time. What is compiled is kept: re-run failed jobs to go on." ;;
          esac
          exit "$status"
        env:
          GH_TOKEN: *token
      - name: Keep what was compiled
        if: always()
        uses: actions/upload-artifact@v7
        with:
          name: objects-${{ matrix.name }}
          path: dist/.shards
          include-hidden-files: true
          if-no-files-found: ignore
          compression-level: 0  # sccache has compressed them
          overwrite: true
      - &logs
        name: Keep the logs
        if: failure() && (runner.os == 'Linux' || env.WHEELMILL_CACHE_DIR)
        uses: actions/upload-artifact@v7
        with:
          name: logs-${{ matrix.name }}
          path: ${{ env.WHEELMILL_CACHE_DIR || '~/.cache/wheelmill' }}/logs
          overwrite: true

  build:
    name: build ${{ matrix.name }}
    needs: [plan, shard]
    if: ${{ !cancelled() && needs.plan.result == 'success' && needs.plan.outputs.builds != '[]' }}
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.builds) }}
    runs-on: *runner
    timeout-minutes: ${{ matrix.timeout }}
    env: *choice
    steps:
      - *checkout
      - *python
      - *nox
      - *place
      - *cache
      - name: Take the shards' shares
        if: matrix.takes
        continue-on-error: true
        uses: actions/download-artifact@v8
        with:
          pattern: objects-${{ matrix.takes }}
          path: dist/.shards
          merge-multiple: true  # each has a folder of its own, so no file comes twice
      - *resume
      - *build
      # Nothing is left once the wheels are made.
      - name: Keep what was compiled, but for the shares
        if: always()
        uses: actions/upload-artifact@v7
        with:
          name: objects-${{ matrix.name }}
          path: |
            dist/.shards
            !dist/.shards/*/*-of-*
            !dist/.shards/compile-times.json
          include-hidden-files: true
          if-no-files-found: ignore
          compression-level: 0
          overwrite: true
      - uses: actions/upload-artifact@v7
        with:
          name: part-${{ matrix.name }}
          path: |
            dist
            !dist/.shards
            !dist/*.tar.gz
            !dist/*-any.whl
          include-hidden-files: true
          if-no-files-found: error
          overwrite: true
      - uses: actions/upload-artifact@v7
        with:
          name: times-${{ matrix.name }}
          path: dist/.shards/compile-times.json
          include-hidden-files: true
          if-no-files-found: ignore
          overwrite: true
      - *logs

  test:
    name: test ${{ matrix.name }}
    needs: [plan, source, build]
    # One failed build does not keep the others from their tests.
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
      - *python
      - *nox
      - *place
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
          || needs.build.result != 'success' && needs.plan.outputs.builds != '[]'
          || needs.test.result != 'success' && needs.plan.outputs.tests != '[]'
          || needs.gpu.result != 'success' && needs.gpu.result != 'skipped'
        run: echo "::error::A build or test did not pass. Re-run failed jobs." && exit 1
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
      - uses: actions/download-artifact@v8
        with:
          pattern: times-*
          path: ${{ runner.temp }}/times
      # Committed beside the matrix, they size the jobs and even the shards.
      - name: Keep the longest time of each source file
        run: |
          mkdir -p "$RUNNER_TEMP/times"
          find "$RUNNER_TEMP/times" -name '*.json' -exec cat {} + | jq --slurp '
            reduce (.[] | tostream | select(length == 2)) as [$path, $value]
              (null; setpath($path; [getpath($path), $value] | max)) // empty' > compile-times.json
          [ -s compile-times.json ] || rm compile-times.json
      - uses: actions/upload-artifact@v7
        with:
          name: compile-times
          path: compile-times.json
          if-no-files-found: ignore
          overwrite: true
