# A farm: other people's packages, built from their sdists and served from one index.
# docs/guides/farm.md says how to run it.
schema: 1

packages:
  - torchsort==0.1.9
  - diso==0.1.4
  # It imports pkg_resources, which setuptools no longer has.
  - source: warp-rnnt==0.7.0
    patches: warp-rnnt-version.patch

cuda: 12.8
gpus: 9.0
torch: {build: 2.10.0}

tests:
  - {python: 3.12, torch: 2.10.0}

release:
  version: 1
  index: site
