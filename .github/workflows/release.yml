# A tag builds, tests and publishes what matrix.yaml plans and its destinations lack. If a job fails
# midway, rerun that job alone: it goes on from the same files. Started by hand, it adds wheels to a
# released version, makes a nightly, yanks, or deploys the index.
# wheelmill's docs/guides/releasing.md has the setup.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:
    inputs:
      tag:
        description: A released version's tag, to add the wheels that it lacks
      nightly:
        description: Make a nightly of this branch
        type: boolean
        default: false
      yank:
        description: What to yank from the index, as NAME==VERSION or a wheel's file name
      reason:
        description: Why, for installers to show
      unyank:
        description: The NAME==VERSION or wheel whose yank is taken back
      run:
        description: The ID of a release's run, to deploy its index

permissions: {}

# Releases take turns, and so do deployments, since each adds to the last.
concurrency:
  group: >-
    release-${{ (github.event_name != 'workflow_dispatch' || inputs.tag || inputs.nightly)
    && 'files' || 'index' }}
  queue: max  # by default, a third run would cancel the one that is waiting

defaults:
  run:
    shell: bash

jobs:
  build:
    name: build
    if: github.event_name != 'workflow_dispatch' || inputs.tag || inputs.nightly
    permissions:
      contents: read
      pages: read  # to learn the index's address
    uses: ./.github/workflows/build.yml  # zizmor: ignore[self-repository] actionlint refuses $/
    with:
      release: true
      ref: ${{ inputs.tag || '' }}
      nightly: ${{ github.event_name == 'schedule' || inputs.nightly == true }}

  # Wheels of your own jobs, such as macOS's, join the release through `release.extra-wheels`. Put
  # those jobs here, have them upload artifacts named extra-*, and add them to `needs` below.

  publish:
    name: publish
    needs: [build]
    # Without this, a skipped `gpu` job in the build would skip every job after it.
    if: >-
      !cancelled() && needs.build.result == 'success'
      && !contains(needs.*.result, 'failure') && !contains(needs.*.result, 'cancelled')
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    environment: ${{ (github.event_name == 'schedule' || inputs.nightly) && 'nightly' || 'release' }}
    permissions:
      attestations: write  # to store the provenance
      contents: write  # to make the GitHub release
      id-token: write  # for trusted publishing, and to sign
      pages: read  # to learn the index's address
    outputs:
      pages: ${{ steps.publish.outputs.pages }}
    env:
      HAS_PASSWORD: ${{ secrets.TWINE_PASSWORD != '' }}
      REF: ${{ inputs.tag }}
      NIGHTLY: ${{ (github.event_name == 'schedule' || inputs.nightly) && 'yes' || '' }}
    steps:
      - &checkout
        uses: actions/checkout@v7
        with:
          fetch-depth: 0  # with the tag, which the files are checked against
          submodules: recursive
          persist-credentials: false
      - &python
        uses: actions/setup-python@v6
        with:
          python-version: "3.12"  # runs nox and wheelmill
      - &nox
        name: Install nox
        run: python -m pip install "nox[uv]"
      - uses: actions/download-artifact@v8
        with:
          name: dist
          path: dist
      - uses: actions/download-artifact@v8
        with:
          pattern: extra-*
          path: ${{ runner.temp }}/extra
      - name: Gather the other jobs' wheels in wheelhouse/
        run: |
          mkdir -p wheelhouse "$RUNNER_TEMP/extra" && echo /wheelhouse/ >> .git/info/exclude
          find "$RUNNER_TEMP/extra" -name '*.whl' -exec cp -t wheelhouse {} +
      # A signature goes into a public log, so nothing is signed that would then be refused.
      - name: Rehearse
        run: nox -s publish-wheels -- --ref "$REF" ${NIGHTLY:+--nightly}
        env: &logins
          GH_TOKEN: ${{ github.token }}
          # Neither is needed for PyPI's trusted publishing.
          TWINE_USERNAME: ${{ secrets.TWINE_USERNAME }}
          TWINE_PASSWORD: ${{ secrets.TWINE_PASSWORD }}
      - name: Attest for GitHub
        if: ${{ !github.event.repository.private && hashFiles('dist/.subjects.sha256') }}
        uses: actions/attest@v4
        with:
          subject-checksums: dist/.subjects.sha256
      - name: Attest for PyPI, which takes that from a trusted publisher only
        if: ${{ !github.event.repository.private && env.HAS_PASSWORD == 'false' }}
        run: |
          if [ -e dist/.repository-files ]; then
            xargs -d '\n' pipx run pypi-attestations==0.0.31 sign < dist/.repository-files
          fi
      - name: Publish
        id: publish
        run: nox -s publish-wheels -- --ref "$REF" ${NIGHTLY:+--nightly} --upload
        env: *logins
      # There is none while the release is left a draft.
      - if: steps.publish.outputs.site
        uses: actions/upload-artifact@v7
        with:
          name: site
          path: ${{ steps.publish.outputs.site }}
          if-no-files-found: error
          overwrite: true

  # Pages ignores a tag's deployment of a commit that it has deployed before, and reports success.
  # So a run on the default branch deploys, and this one ends when it sees the result.
  index:
    name: have the index deployed
    needs: publish
    if: >-
      !cancelled() && needs.publish.result == 'success' && needs.publish.outputs.pages == 'true'
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    permissions:
      actions: write  # to start that run
      contents: read
    steps:
      - *checkout
      - *python
      - *nox
      - &site
        uses: actions/download-artifact@v8
        with:
          name: site
          path: ${{ runner.temp }}/site
      - name: Start the deployment
        run: |
          workflow=${GITHUB_WORKFLOW_REF%%@*}
          gh api "repos/$GITHUB_REPOSITORY/actions/workflows/${workflow##*/}/dispatches" \
            --raw-field "ref=$BRANCH" --raw-field "inputs[run]=$GITHUB_RUN_ID"
        env:
          GH_TOKEN: ${{ github.token }}
          BRANCH: ${{ github.event.repository.default_branch }}
      - name: Wait until the release is served
        run: nox -s confirm-index -- "$RUNNER_TEMP/site" --wait 1800

  site:
    name: put the index into the site
    if: github.event_name == 'workflow_dispatch' && !inputs.tag && !inputs.nightly
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    permissions:
      actions: read  # to get the index from the release's run
      contents: write  # to commit it, where Pages serves a branch
      pages: write  # to have that branch served
    outputs:
      branch: ${{ steps.pages.outputs.branch }}
      artifact: pages-${{ github.run_attempt }}
    steps:
      - *checkout
      - *python
      - *nox
      - name: Learn how Pages is set up
        id: pages
        run: >-
          gh api "repos/$GITHUB_REPOSITORY/pages" --jq '"url=\(.html_url)",
          (select(.build_type == "legacy").source | "branch=\(.branch)", "path=\(.path)")'
          >> "$GITHUB_OUTPUT"
        env:
          GH_TOKEN: ${{ github.token }}
      - name: Get the rest of the site, from its branch or from your script
        run: |
          if [ -n "$BRANCH" ]; then
            git worktree add --detach "$RUNNER_TEMP/pages" "origin/$BRANCH"
          else
            mkdir "$RUNNER_TEMP/pages"
            if [ -e .github/build-site.sh ]; then bash -e .github/build-site.sh "$RUNNER_TEMP/pages"; fi
          fi
        env:
          BRANCH: ${{ steps.pages.outputs.branch }}
      - if: inputs.run
        uses: actions/download-artifact@v8
        with:
          name: site
          path: ${{ runner.temp }}/site
          run-id: ${{ inputs.run }}
          github-token: ${{ github.token }}
      - name: Add what is served now, and yank
        id: index
        run: |
          words=(--root "$RUNNER_TEMP/pages$INSIDE" --url "$SITE")
          if [ -d "$RUNNER_TEMP/site" ]; then words+=(--previous "$RUNNER_TEMP/site"); fi
          if [ -n "$YANK" ]; then words+=(--yank="$YANK" --reason="$REASON"); fi
          if [ -n "$UNYANK" ]; then words+=(--unyank="$UNYANK"); fi
          nox -s index-wheels -- "${words[@]}"
        env:
          SITE: ${{ steps.pages.outputs.url }}
          INSIDE: ${{ steps.pages.outputs.path }}
          YANK: ${{ inputs.yank }}
          REASON: ${{ inputs.reason }}
          UNYANK: ${{ inputs.unyank }}
      - name: Commit it to the branch that Pages serves
        if: steps.pages.outputs.branch
        run: |
          git add --force --all -- . ':!*.wheelmill-index.lock'
          if git diff --cached --quiet; then exit; fi
          git -c user.name=wheelmill -c user.email= commit --message "Update the index of wheels"
          git -c credential.helper='!gh auth git-credential' push origin "HEAD:refs/heads/$BRANCH"
          # A push with a workflow's own token need not start that.
          gh api --method POST "repos/$GITHUB_REPOSITORY/pages/builds"
        working-directory: ${{ steps.index.outputs.site }}
        env:
          GH_TOKEN: ${{ github.token }}
          BRANCH: ${{ steps.pages.outputs.branch }}
      - name: Refuse to replace the docs with the index alone
        if: >-
          !steps.pages.outputs.branch && steps.index.outputs.under
          && !hashFiles('.github/build-site.sh')
        run: |
          echo "::error::A deployment replaces the whole site. Add .github/build-site.sh," \
            "which writes your docs into the folder that it is given."
          exit 1
      - if: ${{ !steps.pages.outputs.branch }}
        uses: actions/upload-pages-artifact@v5
        with:
          name: pages-${{ github.run_attempt }}  # Pages refuses two of one name
          path: ${{ runner.temp }}/pages
      - uses: actions/upload-artifact@v7
        with:
          name: site
          path: ${{ steps.index.outputs.site }}
          if-no-files-found: error
          overwrite: true

  deploy:
    name: deploy the site
    needs: site
    if: ${{ !needs.site.outputs.branch }}
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    permissions:
      id-token: write  # to show Pages which run deploys
      pages: write  # to deploy
    steps:
      - id: deploy
        uses: actions/deploy-pages@v5
        with:
          artifact_name: ${{ needs.site.outputs.artifact }}

  confirm:
    name: check what is served
    needs: [site, deploy]
    if: ${{ !cancelled() && needs.site.result == 'success' && needs.deploy.result != 'failure' }}
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    permissions:
      contents: read
    steps:
      - *checkout
      - *python
      - *nox
      - *site
      - run: nox -s confirm-index -- "$RUNNER_TEMP/site"
