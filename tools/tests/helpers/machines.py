"""A machine that suits the test wheels, in the words of doctor's flags."""

HOPPER = {
    "gpus": "H100",
    "driver": "570.86",
    "platform": "linux-x86_64",
    "glibc": "2.35",
    "python": "3.12",
    "torch": "2.10.0+cu128",
}
