"""Decides which package `import flash_attn` gives: any other that is installed, or else ours."""

import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

_NAME = "flash_attn"
_OURS = Path(__file__).with_name(_NAME)


def other_package() -> ModuleSpec | None:
    """A real flash-attn, even one that comes after us on the path or is an editable install."""
    return next((spec for spec in _candidates() if spec.origin and not _is_ours(spec.origin)), None)


def load() -> None:
    """Turn flash_attn.py, which is being imported, into the package.

    The module and its spec stay the same objects. Other threads may hold them already, and learn
    from the spec that they must wait.
    """
    spec = other_package() or _our_package()
    assert spec.loader
    module = sys.modules[_NAME]
    vars(module.__spec__).update(vars(spec))
    vars(module).update(vars(module_from_spec(spec)), __spec__=module.__spec__)
    spec.loader.exec_module(module)


def _candidates() -> Iterator[ModuleSpec]:
    for finder in sys.meta_path:
        if finder is PathFinder:
            yield from filter(None, (PathFinder.find_spec(_NAME, [entry]) for entry in sys.path))
        elif hasattr(finder, "find_spec") and (spec := finder.find_spec(_NAME, None)):
            yield spec


def _is_ours(origin: str) -> bool:
    """Also of another install of this package."""
    path, own = Path(origin), _OURS.parent.name
    is_loader = path.stem == _NAME and path.with_name(own).is_dir()
    return is_loader or path.parent.parent.name == own


def _our_package() -> ModuleSpec:
    # flash-attn 4 installs only the folder flash_attn/cute, which must stay importable.
    folders = [_OURS, *(Path(entry, _NAME) for entry in sys.path if isinstance(entry, str))]
    locations = [str(folder.absolute()) for folder in folders if folder.is_dir()]
    spec = spec_from_file_location(
        _NAME, _OURS / "__init__.py", submodule_search_locations=locations
    )
    assert spec
    if not any(isinstance(finder, _Missing) for finder in sys.meta_path):
        sys.meta_path.append(_Missing())
    return spec


class _Missing:
    """The last finder, which is asked only for what no other has."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> None:
        # importlib.util.find_spec is how programs ask without wanting an error.
        is_a_question = sys._getframe(2).f_globals.get("__name__") == "importlib.util"
        if name.startswith(f"{_NAME}.") and not is_a_question:
            raise ModuleNotFoundError(
                f"No module named {name!r}: this flash_attn is tile-attn-as-flash, which has only "
                "flash-attn's attention, padding and rotary functions. Install flash-attn for more"
            )
