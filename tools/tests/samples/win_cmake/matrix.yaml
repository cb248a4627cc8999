packages:
  - {path: ., toolchain: [zlib]}
cuda: 13.0
platforms: [windows-amd64]
gpus:
  sm80: 8.0
  sm90: 9.0
