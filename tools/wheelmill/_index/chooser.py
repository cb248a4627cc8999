"""The judgement of `advice` as tables, so that the front page's script holds no rule.

Every combination of answers would be too many to list. But each rule looks at only a few of them,
so a wheel has a few small trees. A branch names a question, and a leaf has the outcome. The script
walks each tree for each GPU, and adds the leaves up.

    {"ask": "driver", "steps": [["0", LEAF], ["525", LEAF]]}     the last step that is not above it
    {"ask": "torch", "cases": {"none": LEAF}, "steps": [...]}    a case goes first
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from wheelmill._advice.diagnosis import (
    PYPI_TORCHES,
    brings_torch,
    diagnose,
    diagnose_torch,
    pinned_major,
    pypi_torch_for,
    torch_to_install_first,
)
from wheelmill._advice.machine import Machine, Remark, Torch, failures
from wheelmill._index import advice
from wheelmill._index.entry import Entry
from wheelmill._profile.profile import Profile
from wheelmill._targets.cuda import CPU, Cuda
from wheelmill._targets.driver import Device
from wheelmill._targets.gpus import FUTURE_GPU, GPU_MODELS, Arch
from wheelmill._targets.label import Label
from wheelmill._targets.platform import ANY_PLATFORM, Platform
from wheelmill._targets.toolkits import BUILD_TOOLKITS, KNOWN_GPUS, driver_for_cubins
from wheelmill._targets.versions import PYTHONS
from wheelmill._wheel.requirements import TorchRange

Tree = dict[str, Any]
NONE = "none"
OTHER_PLATFORM = Platform("other")
_BARE = Machine(ANY_PLATFORM, ())
_ZERO = Version("0")
# Those at which the rules for torch itself change.
_TORCH_CUDAS = frozenset(
    Cuda(cuda.major, cuda.minor or 0)
    for cuda in (*BUILD_TOOLKITS, *(model.first_cuda for model in GPU_MODELS))
)


@dataclass(frozen=True)
class _Question:
    """Each answer, with the machine that it makes of the one so far."""

    name: str
    steps: Mapping[str, Callable[[Machine], Machine]] = field(default_factory=dict)
    cases: Mapping[str, Callable[[Machine], Machine]] = field(default_factory=dict)


def _tree(
    questions: Sequence[_Question], leaf: Callable[[Machine], Tree], machine: Machine = _BARE
) -> Tree:
    if not questions:
        return leaf(machine)
    question, *rest = questions

    def branch(change: Callable[[Machine], Machine]) -> Tree:
        changed = change(machine)
        # With no GPU there is no driver to ask for, and with no torch no CUDA of its own.
        moot = {"driver": not changed.devices, "cuda": not changed.torch}
        is_skipped = rest and moot.get(rest[0].name)
        return _tree(rest[1:] if is_skipped else rest, leaf, changed)

    cases = {text: branch(change) for text, change in question.cases.items()}
    steps: list[tuple[str, Tree]] = []
    for text, change in question.steps.items():
        if (tree := branch(change)) != (steps[-1][1] if steps else None):
            steps.append((text, tree))
    first, *others = [*cases.values(), *(tree for _, tree in steps)]
    if all(other == first for other in others):
        return first
    return {"ask": question.name, "cases": cases, "steps": steps}


def _setting(**fields: Any) -> Callable[[Machine], Machine]:
    return lambda machine: replace(machine, **fields)


def _marked(version: Version) -> Version:
    """An equal version that no requirement spells so, which lets it be found in a message."""
    release = ".".join(map(str, (*version.release, 0, 0, 0, 0)[:5]))
    return Version(release + version.public.removeprefix(version.base_version))


def _versions(name: str, points: Iterable[Version]) -> _Question:
    steps = {str(point): _setting(**{name: _marked(point)}) for point in sorted({_ZERO, *points})}
    return _Question(name, steps)


def _drivers(branches: Iterable[int | None]) -> _Question:
    return _versions("driver", (Version(str(branch)) for branch in branches if branch))


def _gpus(named: Iterable[Arch] = ()) -> _Question:
    """Also those that lie between, since a GPU may be newer than this wheelmill."""
    known = {*KNOWN_GPUS, *named} - {FUTURE_GPU}
    later = (each for g in known for each in (Arch(g.major, g.minor + 1), Arch(g.major + 1, 0)))
    gpus = sorted({Arch(3, 0), *known, *later})
    steps = {str(gpu): _setting(devices=(Device("GPU", gpu),)) for gpu in gpus}
    return _Question("gpu", steps, {NONE: _setting()})


def _edges(specifier: SpecifierSet | None) -> set[Version]:
    """The versions from which on it may judge otherwise."""
    edges = set()
    for named in TorchRange(specifier or SpecifierSet()).named:
        major, minor, micro = named.major, named.minor, named.micro
        starts = [f"{major}.{minor}.{micro}", f"{major}.{minor}.{micro + 1}"]
        starts += [f"{major}.{minor + 1}", f"{major + 1}"]
        after = f"{named.base_version}.post{0 if named.post is None else named.post + 1}"
        if named.dev is not None:
            after = f"{named.base_version}.dev{named.dev + 1}"
        elif named.pre:
            after = f"{named.base_version}{named.pre[0]}{named.pre[1] + 1}"
        edges |= set(map(Version, (named.public, after, *(f"{start}.dev0" for start in starts))))
    return edges


def _torches(versions: Iterable[Version], cudas: Iterable[Cuda]) -> list[_Question]:
    def built_for(cuda: Cuda | None) -> Callable[[Machine], Machine]:
        def change(machine: Machine) -> Machine:
            assert machine.torch
            version = Version(f"{machine.torch.version}+{cuda.label if cuda else CPU}")
            return replace(machine, torch=Torch(version, cuda, lacks_cuda=not cuda))

        return change

    torches = {str(v): _setting(torch=Torch.named(_marked(v))) for v in sorted({_ZERO, *versions})}
    builds = {str(cuda): built_for(cuda) for cuda in sorted({Cuda(1, 0), *cudas})}
    return [
        _Question("torch", torches, {NONE: _setting()}),
        _Question("cuda", builds, {CPU: built_for(None)}),
    ]


def _worded(messages: Iterable[str], machine: Machine) -> list[str]:
    """With a placeholder for each answer, since one machine stands for many."""
    torch, python = machine.torch, machine.python
    # A spelling goes before those that may be a part of it.
    answers = [
        (torch, "{torch}"),
        (machine.devices and f"GPU ({machine.devices[0].arch})", "{gpu}"),
        (machine.driver, "{driver}"),
        (machine.glibc, "{glibc}"),
        (python and machine.python_name, "{python}"),
        (python, "{python}"),
        (torch and torch.version, "{torch}"),
    ]
    worded = []
    for message in messages:
        for answer, name in answers:
            message = message.replace(str(answer), name) if answer else message
        worded.append(message)
    return worded


def _leaf(remarks: list[Remark], machine: Machine, **more: object) -> Tree:
    notes = (r.message for r in remarks if r.status in ("warning", "unknown"))
    leaf = {
        "fails": _worded(failures(remarks), machine),
        "notes": _worded(notes, machine),
        "distance": advice.distance(remarks),
        **more,
    }
    return {key: value for key, value in leaf.items() if value}


def _judging(profile: Profile, topic: str) -> Callable[[Machine], Tree]:
    def leaf(machine: Machine) -> Tree:
        return _leaf([r for r in diagnose(profile, machine) if r.topic == topic], machine)

    return leaf


class Tables:
    """The trees of a site's wheels. Each is made once, from just the facts that its rules read."""

    def __init__(self, platforms: Iterable[Platform], cudas: Iterable[Cuda]) -> None:
        each = {str(p): _setting(platform=p) for p in (*platforms, OTHER_PLATFORM)}
        self._platforms = _Question("platform", cases=each)
        self._cudas = {*_TORCH_CUDAS, *cudas}
        self._cudas.add(Cuda(max(self._cudas).major + 1, 0))
        self._made: dict[object, Tree] = {}

    def for_system(self, entry: Entry) -> list[Tree]:
        """What its tags decide."""
        profile = entry.profile
        tagged = Profile(profile.tags, python=profile.python)
        floor = profile.oldest_glibc
        return [
            self._once(("platform", profile.platforms), lambda: self._platform(tagged)),
            self._once(("python", profile.tags, profile.python), lambda: _python(tagged)),
            self._once(("glibc", floor), lambda: _glibc(floor)),
        ]

    def for_build(self, entry: Entry, release: advice.Release) -> list[Tree]:
        """What its code and its torch decide."""
        whole, is_all_gpu = entry.profile, release.is_all_gpu(entry)
        code = ("code", "cuda", "compiles_at_run_time", "falls_back_to_jit")
        kind = (
            *(getattr(whole, name) for name in code),
            *(tuple(whole.gpus.items()), is_all_gpu, release.is_prebuilt),
            *(entry.is_for_cpu, entry.other_gpus, bool(entry.label.text)),
        )

        def for_gpu() -> Tree:
            part = entry.model_copy(update={"profile": _part(whole, *code, "gpus")})
            return _gpu(part, is_all_gpu, release.is_prebuilt)

        needs = ("torch", "torch_abi", "torch_is_optional", "cuda", "linked_cuda", "brought_cuda")
        torch = replace(_part(whole, *needs), tags=whole.tags)
        need = (*(getattr(whole, name) for name in needs), whole.platforms)
        trees = [
            self._once(("gpu", *kind), for_gpu),
            self._once(("torch", *need), lambda: _torch(torch)),
        ]
        if whole.needs_torch:
            is_judged = not entry.is_for_cpu and not entry.other_gpus
            trees.append(self._once((*need, is_judged), lambda: self._no_torch(torch, is_judged)))
        if advice.uses_gpu_through_torch(whole):
            trees.append(self._once("torch itself", self._torch_itself))
        return trees

    def _once(self, key: object, make: Callable[[], Tree]) -> Tree:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def _platform(self, profile: Profile) -> Tree:
        def leaf(machine: Machine) -> Tree:
            found = [r for r in diagnose(profile, machine) if r.topic == "platform"]
            messages = (
                r.message.replace(f"not {machine.platform}", "not {platform}") for r in found
            )
            # Nothing else is judged of a wheel for another platform.
            return _leaf(found, machine, fails=list(messages), alone=bool(found))

        return _tree([self._platforms], leaf)

    def _no_torch(self, profile: Profile, is_judged: bool) -> Tree:
        """It takes long to make, so wheels share it that differ only in their words."""
        first = torch_to_install_first(profile)
        words, placeholder = (
            (first, "{torchFirst}") if first else (str(profile.torch[0]), "{needs}")
        )

        def leaf(machine: Machine) -> Tree:
            found = advice.remarks_on_brought_torch(profile, machine) if is_judged else []
            remarks = [replace(r, message=r.message.replace(words, placeholder)) for r in found]
            line = pypi_torch_for(profile, machine) if brings_torch(profile, machine) else None
            # Of several GPUs' pins, the script takes that with the highest number.
            pin = (PYPI_TORCHES.index(line), line.pin) if line and line.pin else None
            return _leaf(remarks, machine, pin=pin)

        def make() -> Tree:
            drivers = _drivers(driver_for_cubins(line.cuda) for line in PYPI_TORCHES)
            tree = _tree([self._platforms, _gpus(), drivers], leaf)
            return {"ask": "torch", "cases": {NONE: tree}, "steps": [("0", {})]}

        suited = (line.suits(profile) for line in PYPI_TORCHES)
        return self._once((*suited, placeholder, is_judged), make)

    def _torch_itself(self) -> Tree:
        def leaf(machine: Machine) -> Tree:
            stops = _worded(failures(diagnose_torch(machine)), machine)
            return {"stops": stops} if stops else {}

        drivers = _drivers(map(driver_for_cubins, self._cudas))
        return _tree([*_torches((), self._cudas), _gpus(), drivers], leaf)


def _part(profile: Profile, *names: str) -> Profile:
    return Profile(frozenset(), **{name: getattr(profile, name) for name in names})


def _python(profile: Profile) -> Tree:
    edges = (Version(edge.base_version) for edge in _edges(profile.python) if edge.major == 3)
    pythons = sorted({*map(Version, PYTHONS), *edges})
    threads = {"gil": _setting(), "free": _setting(is_free_threaded=True)}
    questions = [
        _Question("threads", cases=threads),
        _Question("python", {str(each): _setting(python=_marked(each)) for each in pythons}),
    ]
    machine = replace(_BARE, platform=profile.platforms[0])
    return _tree(questions, _judging(profile, "python"), machine)


def _glibc(floor: Version | None) -> Tree:
    if not floor:
        return {}
    return _tree(
        [_versions("glibc", [floor])], _judging(Profile(frozenset(), glibc=floor), "glibc")
    )


def _gpu(entry: Entry, is_all_gpu: bool, is_prebuilt: bool) -> Tree:
    def leaf(machine: Machine) -> Tree:
        remarks = advice.remarks_on(entry, machine)
        is_idle = advice.leaves_gpu_idle(entry, is_prebuilt, machine)
        merit = (*advice.merit(entry, remarks, machine), bool(entry.label.text))
        preference = advice.preference(entry.profile, is_all_gpu, machine)
        if failures(remarks):
            return _leaf(remarks, machine)
        return _leaf(remarks, machine, idle=is_idle, merit=merit, preference=preference)

    supports = entry.profile.gpus
    floors = (driver for s in supports.values() for driver in (s.driver, s.driver_for_some))
    return _tree([_gpus(supports), _drivers(floors)], leaf)


def _torch(profile: Profile) -> Tree:
    untagged = replace(profile, tags=frozenset())

    def leaf(machine: Machine) -> Tree:
        if not machine.torch:
            first = torch_to_install_first(profile)
            return {"notes": [first], "torchFirst": first} if first else {}
        # The GPU's leaf has the preference that holds with no torch, and this what torch adds.
        own, usual = (advice.preference(profile, False, each) for each in (machine, _BARE))
        gain = [a - b for a, b in zip(own, usual, strict=True)]
        remarks = [r for r in diagnose(untagged, machine) if r.topic == "torch"]
        return _leaf(remarks, machine, preference=gain if any(gain) else None)

    majors = {*profile.linked_cuda, pinned_major(profile), profile.cuda and profile.cuda.major}
    cudas = {Cuda(major + step, 0) for major in majors if major for step in (0, 1)}
    required = profile.torch[0] if profile.torch else TorchRange(SpecifierSet())
    for cuda in filter(None, (Label.in_version(named).cuda for named in required.named)):
        cudas |= {Cuda(cuda.major, (cuda.minor or 0) + step) for step in (0, 1)}
    return _tree(_torches(_edges(required.specifier), cudas), leaf)
