packages: [.]
cuda: 12.8
gpus:
  sm80: [8.0, 8.6]
  sm90: 9.0
torch: {build: 2.10.0}
tests:
  - {python: 3.12, torch: 2.10.0}
