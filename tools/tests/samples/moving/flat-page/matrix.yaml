packages:
  - {path: ., python: PYTHON, torch: 2.10.0}
cuda: [12.6, 12.8]
gpus: [8.0, 9.0]
for-cuda:
  12.8: {gpus: [9.0, 12.0]}
label: "torch{torch.digits}{cuda.label}"
release:
  repository: REPOSITORY
  github: public
  index: {url: SITE/, files: github, find-links: index.html, take-over: SITE/}
