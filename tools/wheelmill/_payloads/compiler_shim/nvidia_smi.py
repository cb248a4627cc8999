"""Stands in for nvidia-smi and __nvcc_device_query, and tells a build script the wheel's GPUs."""

import getopt
import json
import os
import sys
from typing import TypedDict

from .shared import ON_WINDOWS, Config, called_as, note_question, read_config, report

PROGRAMS = ("nvidia-smi", "__nvcc_device_query")
MACHINE_FILE = "machine.json"
_ALIASES = {"gpu_name": "name", "compute_capability": "compute_cap"}
_LONG_NAMES = {"-L": "list-gpus", "-q": "query", "-h": "help", "-i": "id"}
_OF_ONE_GPU = ("name", "compute_cap")
_BAD_ARGUMENT, _NO_DEVICE = 2, 6  # nvidia-smi's own statuses


class Machine(TypedDict):
    cuda: str
    driver: str
    names: dict[str, str]  # a product for each GPU


class _UnknownError(Exception):
    """It holds the part of the question that has no answer."""


def _parse(words: list[str]) -> dict[str, str]:
    """Each option's value, by its long name."""
    names = ["list-gpus", "query", "version", "help", "query-gpu=", "format=", "id="]
    try:
        options, rest = getopt.gnu_getopt(words, "Lqhi:", names)
    except getopt.GetoptError:
        raise _UnknownError(f"'{' '.join(words)}'") from None
    if rest:
        raise _UnknownError(f"'{' '.join(rest)}'")
    return {_LONG_NAMES.get(name, name[2:]): value for name, value in options}


def _devices(config: Config, machine: Machine) -> list[dict[str, str]]:
    """Each with all that is known of it, by the names of --query-gpu."""
    return [
        {
            "index": str(index),
            "name": machine["names"][gpu],
            "compute_cap": "{}.{}".format(*divmod(int(gpu), 10)),
            "count": str(len(config["gpus"])),
            "driver_version": machine["driver"],
        }
        for index, gpu in enumerate(config["gpus"])
    ]


def _table(fields: list[str], style: str, devices: list[dict[str, str]]) -> list[str]:
    styles = {word.strip() for word in style.split(",")}
    if unknown := [field for field in fields if field not in devices[0]]:
        raise _UnknownError(f"the field '{unknown[0]}'")
    if "csv" not in styles or styles - {"csv", "noheader", "nounits"}:
        raise _UnknownError(f"--format={style}")
    rows = [[device[field] for field in fields] for device in devices]
    return [", ".join(row) for row in (rows if "noheader" in styles else [fields, *rows])]


def _answer(words: list[str], config: Config, machine: Machine) -> tuple[list[str], bool]:
    """Its lines, and whether they depend on which GPU is the first."""
    asked, devices = _parse(words), _devices(config, machine)
    driver, cuda = machine["driver"], machine["cuda"]
    if "help" in asked:
        known = ",".join(devices[0])
        return [f"nvidia-smi [-L | -q | --version | --query-gpu={known}] [-i INDEX]"], False
    if "version" in asked:
        versions = {"NVIDIA-SMI version": driver, "DRIVER version": driver, "CUDA Version": cuda}
        return [f"{name:20}: {version}" for name, version in versions.items()], False
    if "id" in asked:
        by_index = {device["index"]: device for device in devices}
        if not set(asked["id"].split(",")) <= set(by_index):
            print("No devices were found")
            sys.exit(_NO_DEVICE)
        devices = [by_index[index] for index in asked["id"].split(",")]
    if "query-gpu" in asked:
        spelled = (field.strip() for field in asked["query-gpu"].split(","))
        fields = [_ALIASES.get(field, field) for field in spelled]
        lines = _table(fields, asked.get("format", "csv"), devices)
        return lines, any(field in _OF_ONE_GPU for field in fields)
    if "list-gpus" in asked:
        line = "GPU {index}: {name} (UUID: GPU-00000000-0000-0000-0000-{index:0>12})"
        return [line.format_map(device) for device in devices], True
    if "query" in asked:
        top = {"Driver Version": driver, "CUDA Version": cuda, "Attached GPUs": devices[0]["count"]}
        lines = [f"{name:42}: {value}" for name, value in top.items()]
        for device in devices:
            lines += [f"GPU {device['index']}", f"{'    Product Name':42}: {device['name']}"]
        return lines, True
    banner = f"NVIDIA-SMI {driver}    Driver Version: {driver}    CUDA Version: {cuda}"
    rows = (banner, *("{index:>3}  {name}".format_map(device) for device in devices))
    rule = f"+{'-' * 89}+"
    return [rule, *(f"| {row:87} |" for row in rows), rule], True


def _is_run_by_nvcc() -> bool:
    """It asks for -arch=native, perhaps through a shell, and takes every GPU."""
    if ON_WINDOWS:
        return "_HERE_" in os.environ  # nvcc sets that for its steps
    name, process = "sh", str(os.getppid())
    while name == "sh":
        with open(f"/proc/{process}/stat", encoding="utf-8", errors="replace") as file:
            start, _, rest = file.read().rpartition(")")
        name, process = start.partition("(")[2], rest.split()[1]
        if process == "0":
            break
    return name == "nvcc"


def main() -> None:
    config, program, words = read_config(), called_as(), sys.argv[1:]
    with open(f"{os.path.dirname(__file__)}/{MACHINE_FILE}", encoding="utf-8") as file:
        machine: Machine = json.load(file)
    try:
        if program == "nvidia-smi":
            lines, is_of_one = _answer(words, config, machine)
        else:
            lines, is_of_one = [",".join(config["gpus"])], not _is_run_by_nvcc()
    except _UnknownError as error:
        text = f"nvidia-smi is wheelmill's, which knows the wheel's GPUs but not {error}."
        report(config, "nvidia-smi", text)
        print(f"error: {text}", file=sys.stderr)
        sys.exit(_BAD_ARGUMENT)
    if is_of_one or program == "nvidia-smi":
        report(config, "nvidia-smi", f"{program} reported the wheel's GPUs to the build script.")
    if is_of_one and len(config["gpus"]) > 1:
        note_question(config)
    print(*lines, sep="\n", end="\n" if program == "nvidia-smi" else "")
