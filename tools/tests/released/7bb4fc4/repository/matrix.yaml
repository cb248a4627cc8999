# yaml-language-server: $schema=tools/wheelmill/_project/matrix.schema.json
# Every wheel that this repository ships. `wheelmill plan` lists them.
# docs/reference/matrix.md has the keys.
schema: 1

packages:
  - packages/tile-attn

cuda: [12.6, 12.8, 13.0]

# One wheel per group, and one more that holds them all plus PTX for later GPUs.
gpus:
  sm80: [8.0, 8.6, 8.9]
  sm90: 9.0
  sm100: 10.0
  sm120: 12.0

exclude:
  - {cuda: 12.6, gpus: [sm100, sm120]}  # Blackwell needs CUDA 12.8

# The CUDA versions to build on each platform.
platforms:
  linux-x86_64: all
  linux-aarch64: 13.0

glibc: 2.28

torch:
  supported: ">=2.9"
  build: 2.10.0

size:
  group: 15 MB
  all: 25 MB

# The variant that goes to PyPI, without a local version.
default: {cuda: 12.8, gpus: all}

tests:
  - {python: 3.10, torch: 2.9.0}   # torch for CUDA 12
  - {python: 3.14, torch: 2.16.0}  # torch for CUDA 13

# Where `nox -s release -- --upload` sends them. docs/guides/releasing.md has the steps.
release:
  repository: pypi
  github: public  # of this checkout's remote
  index: {url: pages, files: github}
  # gpu-evidence: [{gpu: 9.0, platform: linux-x86_64}]  # once a GPU runner tests each release
