"""What a project's own [tool.cibuildwheel] says of one macOS wheel, as cibuildwheel reads it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from packaging.version import Version

from wheelmill._base.errors import InputError
from wheelmill._project.package import Package
from wheelmill._targets.platform import Platform, oldest_macos

TARGET = "MACOSX_DEPLOYMENT_TARGET"
# It stands for a command's output, and for a variable of the machine that builds.
_NOT_YET_KNOWN = "\0"


@dataclass(frozen=True)
class MacSettings:
    target: str  # the oldest macOS that the wheel is for
    env: Mapping[str, str]  # those of its variables that are known before the build
    before_build: str
    config_settings: Mapping[str, str | list[str]]
    frontend_args: Sequence[str]
    repair: str
    has_own_repair: bool


def build_identifier(python: str, system: str) -> str:
    """cibuildwheel's name for a build. `system` is like manylinux_x86_64 or macosx_arm64."""
    return f"cp{python.replace('.', '')}-{system}"


def read_mac_settings(package: Package, python: str, platform: Platform) -> MacSettings:
    """It runs none of the project's commands."""
    # Late, since they are slow to import and few matrices have macOS.
    from cibuildwheel import options
    from cibuildwheel.errors import FatalError
    from cibuildwheel.frontend import BuildFrontendConfig, parse_config_settings

    files = (package.folder / name for name in options.CONFIG_FILE_NAMES)
    file = next((each for each in files if each.exists()), None)
    commands = options.ListFormat(sep=" && ")
    pairs = options.ShlexTableFormat(default_value="")
    fields = options.ShlexTableFormat(sep="; ", pair_sep=":", allow_merge=False)
    try:
        reader = options.OptionsReader(file, platform="macos", env={})
        with reader.identifier(build_identifier(python, f"macosx_{platform.machine}")):
            written = reader.get("environment", option_format=options.EnvironmentFormat())
            before_build = reader.get("before-build", option_format=commands)
            settings = parse_config_settings(reader.get("config-settings", option_format=pairs))
            frontend = reader.get("build-frontend", option_format=fields)
            repair = reader.get("repair-wheel-command", option_format=commands)
        is_usual = frontend in ("", "default")
        arguments = () if is_usual else BuildFrontendConfig.from_config_string(frontend).args
        env = _variables(written)
    except (FatalError, Exception) as error:  # a value of the wrong kind gives any error
        cause = str(error) or "A value is of the wrong kind."
        message = f"{file}: cibuildwheel refuses its settings for macOS. Correct them. {cause}"
        raise InputError("bad-value", package.tree.in_users_words(message)) from None
    return MacSettings(
        target=_target(package, {**package.declared.env, **env}, oldest_macos(python, platform)),
        env={name: text for name, text in env.items() if _NOT_YET_KNOWN not in text},
        before_build=before_build,
        config_settings=settings,
        frontend_args=arguments,
        repair=repair,
        has_own_repair=repair != reader.default_platform_options["repair-wheel-command"],
    )


def _variables(written: str) -> dict[str, str]:
    from cibuildwheel.environment import parse_environment

    environment = parse_environment(written)
    outside = dict.fromkeys(re.findall(r"\$\{?(\w+)", written), _NOT_YET_KNOWN)
    values = environment.as_dictionary(outside, executor=lambda command, env: _NOT_YET_KNOWN)
    return {each.name: values[each.name] for each in environment.assignments}


def _target(package: Package, env: Mapping[str, str], oldest: str) -> str:
    """Like cibuildwheel, it raises one that is older than the Python itself allows."""
    target = env.get(TARGET, oldest)
    if not re.fullmatch(r"\d\d(\.\d{1,2}){0,2}", target, re.ASCII):
        what = "is worked out during the build" if _NOT_YET_KNOWN in target else f"is '{target}'"
        raise InputError(
            "bad-value",
            f"The {TARGET} of {package.title} {what}, and the plan needs it for the wheel's name. "
            "Write a version of macOS there, like 14.0.",
        )
    return max(target, oldest, key=Version)
