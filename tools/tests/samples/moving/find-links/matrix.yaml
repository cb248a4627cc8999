packages:
  - {path: ., python: PYTHON, torch: [2.9.0, 2.9.1]}
cuda: [cpu, 12.8]
gpus: 9.0
label: "pt{torch.short}{cuda.label}"
release:
  tag: "{version}"
  repository: REPOSITORY
  extra-wheels: wheelhouse/*.whl
  index:
    url: SITE/whl/
    find-links: "torch-{torch}+{cuda.label}.html"
    take-over: SITE/whl/
