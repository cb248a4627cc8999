packages:
  - {path: ., python: PYTHON, torch: 2.10.0, pure-env: {BUILD_NO_CUDA: 1}}
cuda: 12.8
gpus: 9.0
label: "pt{torch.short}{cuda.label}"
release:
  repository: REPOSITORY
  github: public
  index:
    url: pages
    under: whl
    files: github
    find-links: "{name}/"
    take-over: SITE/whl/
  nightly: {schedule: "17 3 * * *", keep: 1}
