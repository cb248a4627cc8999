"""The lines of a first matrix that keep a project's label and the settings of its builds."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from wheelmill._base.errors import InputError, listing
from wheelmill._init.axes import Axes
from wheelmill._init.builds import Build, Key
from wheelmill._init.shell import UNKNOWN, Found
from wheelmill._project.pyproject import Declarations
from wheelmill._targets.cuda import parse_cuda_or_cpu
from wheelmill._targets.templates import fill

_Settings = Mapping[Key, tuple[Found, ...]]
_SHARED = ""
_GLIBCS = ("2.17", "2.28", "2.34", "2.39")
# Where one's text starts another's, the longer comes first.
_CUDA_SPELLINGS = (
    "{cuda.label}", "cuda{cuda.short}", "cu{cuda}", "cuda{cuda}", "cu{cuda.major}",
    "cuda{cuda.major}",
)  # fmt: skip
_TORCH_SPELLINGS = ("{torch}", "{torch.digits}", "{torch.series}", "{torch.short}")


def origin(places: Iterable[str]) -> str:
    """The comment that says where a value came from, by the first line of each file."""
    firsts: dict[str, str] = {}
    for place in filter(None, places):
        firsts.setdefault(place.rpartition(":")[0], place)
    return f"  # from {listing(firsts.values(), 2)}" if firsts else "  # chosen by init"


def as_list(values: Iterable[object]) -> str:
    return f"[{', '.join(map(str, values))}]"


def quoted(text: str) -> str:
    is_plain = re.fullmatch(r"[\w./][\w./-]*", text, re.ASCII)
    return text if is_plain else json.dumps(text, ensure_ascii=False)


def glibc_lines(builds: Sequence[Build], notes: list[str]) -> Iterator[str]:
    images = (build.glibc for build in builds if build.glibc)
    tags = {each.text.replace("2014", "2.17").replace("_", "."): each.where for each in images}
    if oldest := min(tags, default=None):
        glibc = max((each for each in _GLIBCS if each <= oldest), default=_GLIBCS[0])
        if tags.keys() != {glibc}:
            notes.append(
                f"{tags[oldest]}: Your images have glibc {listing(sorted(tags))}. A matrix has "
                f"one of {listing(_GLIBCS)} for all of its wheels, so it got {glibc}."
            )
        yield f"glibc: {glibc}{origin([tags[oldest]])}"


def label_lines(
    builds: Sequence[Build], in_script: Found | None, notes: list[str]
) -> Iterator[str]:
    """The template that spells most of the project's labels."""
    labelled = [(build, build.label) for build in builds if build.label]
    templates = dict.fromkeys(_template_of(label.text, build) for build, label in labelled[::-1])
    fitting = Counter(
        template
        for template in templates
        for build, label in labelled
        if "{cuda" in template and _filled(template, build) == label.text
    )
    if fitting:
        ((template, _),) = fitting.most_common(1)
        yield ""
        yield f"label: {json.dumps(template)}{origin(label.where for _, label in labelled)}"
        known = (each for each in labelled if each[1].text != UNKNOWN)
        if others := [label for b, label in known if _filled(template, b) != label.text]:
            texts = listing(dict.fromkeys(label.text for label in others), 2)
            notes.append(
                f"{others[0].where}: The matrix has one label, which never gives {texts}. "
                "Check that it is true of each wheel, and exclude those of which it is not."
            )
    elif own := labelled[0][1] if labelled else in_script:
        notes.append(
            f"{own.where}: This gives the version a label, which init cannot follow. To keep your "
            'file names, add a template like `label: "torch{torch.digits}{cuda.label}"`.'
        )


def _template_of(label: str, build: Build) -> str:
    for spellings in (_CUDA_SPELLINGS, _TORCH_SPELLINGS):
        for spelling in spellings:
            if (text := _filled(spelling, build)) and text in label:
                label = label.replace(text, spelling, 1)
                break
    return label


def _filled(template: str, build: Build) -> str | None:
    try:
        cuda = parse_cuda_or_cpu(build.cuda.text) if build.cuda else None
        return fill(template, cuda, build.torch.text if build.torch else None)
    except (InputError, ValueError):
        return None


def settings_lines(
    axes: Axes, of_scripts: _Settings, declared: Declarations, notes: list[str]
) -> Iterator[str]:
    """For a package's entry: what all CUDA versions share, and then what each has of its own."""
    tables = _by_cuda(axes, notes)
    tables[_SHARED] = {**of_scripts, **tables[_SHARED]}
    own = [("env", name) for name in declared.env]
    own += [("config-settings", name) for name in declared.config_settings]
    alike: dict[object, list[str]] = {}
    for cuda, table in tables.items():
        tables[cuda] = {key: found for key, found in table.items() if found and key not in own}
        if cuda != _SHARED and tables[cuda]:
            texts = tuple((key, _texts(table, key)) for key in tables[cuda])
            alike.setdefault(texts, []).append(cuda)
    yield from _table(tables[_SHARED], " " * 4)
    if alike:
        yield "    for-cuda:"
    for cudas in alike.values():
        yield f"      {', '.join(cudas)}:"
        yield from _table(tables[cudas[0]], " " * 8)


def _by_cuda(axes: Axes, notes: list[str]) -> dict[str, dict[Key, tuple[Found, ...]]]:
    builds_of = {cuda: axes.of_cuda(cuda) for cuda in axes.values("cuda")}
    tables: dict[str, dict[Key, tuple[Found, ...]]] = {cuda: {} for cuda in (_SHARED, *builds_of)}
    every = {key: found for build in axes.builds[::-1] for key, found in build.settings.items()}
    differing: dict[str, dict[str, None]] = {}
    for key, found in every.items():
        values = {c: {_texts(b.settings, key) for b in builds} for c, builds in builds_of.items()}
        distinct = {texts for each in values.values() for texts in each}
        if any(UNKNOWN in text for texts in distinct for text in texts):
            reason = "init cannot tell its value"
        elif any(len(each) > 1 for each in values.values()):
            reason = "it differs between the wheels of one CUDA version"
        else:
            for cuda, (build, *_) in builds_of.items():
                tables[_SHARED if len(distinct) == 1 else cuda][key] = build.settings.get(key, ())
            for build in axes.builds:
                if _texts(build.settings, key) not in values[axes.cell(build).cuda]:
                    differing.setdefault(str(build.platform), {})[key[1]] = None
            continue
        notes.append(f"{found[0].where}: {key[1]} is not carried over, since {reason}.")
    notes += (
        f"A matrix has the same settings for all platforms, and on {platform} yours differ in "
        f"{listing(names, 8)}."
        for platform, names in differing.items()
    )
    return tables


def _texts(settings: _Settings, key: Key) -> tuple[str, ...]:
    return tuple(found.text for found in settings.get(key, ()))


def _table(settings: _Settings, indent: str) -> Iterator[str]:
    section = None
    for key in sorted(settings):
        if key[0] != section:
            yield f"{indent}{(section := key[0])}:"
        texts = [json.dumps(text, ensure_ascii=False) for text in _texts(settings, key)]
        value = as_list(texts) if texts[1:] or section == "test" else texts[0]
        yield f"{indent}  {quoted(key[1])}: {value}{origin([settings[key][0].where])}"
