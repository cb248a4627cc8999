packages:
  - {path: ., python: 3.12}
cuda: cpu
platforms: [macos-arm64]
