packages: [.]
cuda: [cpu, 12.8]
gpus: 9.0
tests:
  - python: 3.10
