"""Go through a build's calls without compiling, to learn what it would compile.

Each object is a small one that holds only a hash of what went into it, and the links are real. So
two rehearsals make the same wheel only if the builds would, apart from the GPUs of the fatbins.
MSVC's linker refuses such objects, so on Windows a link makes a placeholder too.
"""

import hashlib
import json
import os
import re
import shlex
import subprocess
from collections.abc import Iterator

from . import headers, host, msvc, reads, running
from .arguments import INPUT, Call, Option, is_linkable
from .gpu_flags import GPU_OPTIONS, asked_codes
from .shared import (
    JOINED,
    JOURNAL_FILE,
    ON_WINDOWS,
    RAN,
    REHEARSED,
    Config,
    is_first_to,
    is_scratch,
    project_path,
    real_path,
    report,
)

# Thrust and CUB name a namespace after the list of GPUs. That counts only if a symbol is in it.
NAMED_AFTER_GPUS = re.compile(rb"((?:THRUST|CUB|_V)_\d{6}(?:_SM)?)(?:_\d+)+")
HAS_MAIN = re.compile(r"\bint\s+main\s*\(")
_LARGEST_PROBE = 2000
_MARK, _TRIAL = "wheelmill rehearsed ", "on-trial"
# As it stands in a placeholder, and so in all that is made from one.
PLACEHOLDER = re.compile(rf'\["{RAN}", "{_MARK}(\w*)"'.encode())
# Every link keeps a constructor. Whatever runs or loads it learns nothing true, so that is noted.
_OBJECT = """
#include <stdio.h>
#include <unistd.h>
__attribute__((weak)) int main(void) {{ return 1; }}
__attribute__((constructor)) static void ran(void) {{
  FILE* journal = fopen("{journal}", "a");
  fputs("[\\"{kind}\\", \\"{mark}\\"]\\n", journal);
  fclose(journal);
  _exit(1);
}}
"""
# These say where files lie, and the text or the files' hashes say the rest.
_PLACES = (
    *(INPUT, "o", "odir", "I", "isystem", "iquote", "L", "MF", "MT", "MQ", "ccbin"),
    *("object", "program", "implib"),  # MSVC's
)


def identity_of(call: Call, config: Config) -> str:
    """The sources and options of a call, but for its GPUs. It starts with a name for people."""
    random = rf"({re.escape(config['work'])}|\.\.)/tmp/[^/]+|\.mesonpy-\w+"
    options = [(each.name, each.value) for each in call.without(*_PLACES, *GPU_OPTIONS).options]
    names = [project_path(path, config) for path in call.sources or [call.output]]
    if config["share"]:  # each object counts, though only its folders of headers may differ
        options.append(("o", project_path(call.output, config)))
    spelled = str(options).replace(r"\\", "/") if ON_WINDOWS else str(options)
    name, text = (re.sub(random, "", each) for each in (", ".join(names), spelled))
    return f"{name}\t{_hash(call.tool, text, call.variables)}"


def is_rehearsed(call: Call, config: Config) -> bool:
    """A probe is really run, or the script would go another way than it does in the build."""
    if call.phase in ("text", "header"):
        return False
    if call.sources:
        is_probe = _may_be_probe if config["rehearsal"] in ("name", "headers") else is_scratch
        return not all(is_probe(source, config) for source in call.sources)
    return call.phase != "object" and any(map(marks_in, _named_files(call, config)))


def _may_be_probe(source: str, config: Config) -> bool:
    """A script may also write its probe beside its objects, or keep one among its sources."""
    if is_scratch(source, config):
        return True
    if not os.path.isfile(source):
        return False
    text = reads.text_of(source) if os.path.getsize(source) < _LARGEST_PROBE else ""
    is_named = re.match(r"(probe|conftest|try|check|test)(?![a-z])", os.path.basename(source))
    is_new = os.stat(source).st_ctime_ns > os.stat(f"{config['work']}/cuda/bin").st_ctime_ns
    return bool(HAS_MAIN.search(text) or (text and is_named and is_new))


def is_on_trial(call: Call, config: Config) -> bool:
    """Whether this is the one file that a trial really compiles."""
    is_fit = call.has_cuda or not config["expects_kernels"]
    return bool(config["trial"]) and is_fit and is_first_to(_TRIAL, config)


def comes_before_trial(config: Config) -> bool:
    return config["trial"] == "up-to-first" and not os.path.exists(f"{config['work']}/{_TRIAL}")


def rehearse(call: Call, identity: str, config: Config) -> running.Done:
    codes = sorted(asked_codes(call).values()) if call.tool == "nvcc" else []
    contents = {}
    for source in call.sources:
        others = (o for o in call.options if o.name != INPUT or o.value == source)
        done, texts = _texts(call.having(others), config)
        if done.returncode:
            return done
        # A fatbin can be sliced where it lies, and so is judged GPU by GPU. Other code cannot be.
        is_whole = call.phase in ("code", "fatbin")
        made_of = (texts, codes) if is_whole else texts.get("host")
        contents[source] = _hash(identity, made_of) if texts else mark_of(identity)
        for gpu, text in texts.items():
            report(config, REHEARSED, f"{identity} {gpu} {text}")
    named = _hash(identity, *map(_timeless_hash, _named_files(call, config)))
    report(config, REHEARSED, f"{identity} {named}")
    for code in codes:
        report(config, REHEARSED, f"{identity} {code}")
    if call.tool == "nvcc" and (rules := call.last("MF")):
        open(rules, "w").close()
    if call.phase == "link" and config["share"]:
        marks = [*contents.values(), *(m for f in _named_files(call, config) for m in marks_in(f))]
        report(config, JOINED, " ".join(["library" if call.has("shared") else "program", *marks]))
    if call.phase in ("link", "partial-link"):
        if ON_WINDOWS:
            return _link_placeholder(call, _hash(named, contents, call.values(INPUT)), config)
        return _link(call, contents, config)
    if call.phase == "device-link":
        contents = {call.output: _hash(named, contents)}
    for source, content in contents.items():
        _write_object(call.output_for(source), content, config)
    return running.Done([], 0)


def _texts(call: Call, config: Config) -> tuple[running.Done, dict[str, str]]:
    """A hash of what the compiler would be given, for the host and for each GPU."""
    done, texts = running.Done([], 0), {}
    if config["rehearsal"] == "arguments":
        return done, {"host": reads.sha256_of(call.sources[0])}
    if config["rehearsal"] in ("name", "headers"):
        if rules := call.last("MF"):
            open(rules, "w").close()
        if config["rehearsal"] == "name" or not headers.is_worth_searching(call, config):
            return done, {}
        call = call.without("MD", "MMD", "MF", "MT", "MQ", "MP")
    if config["rehearsal"] == "headers":
        with running.watched(call, config, is_cached=False) as (env, folder):
            for step in _gcc_steps(call, env, config)[1][:1]:
                headers.search(call, step, env, folder, config)
        return done, {}
    for step, done in (_msvc_texts if ON_WINDOWS else _gcc_texts)(call, config):
        if done.returncode:
            return running.Done(done.args, done.returncode, b"", done.stderr), {}
        text = NAMED_AFTER_GPUS.sub(rb"\1", done.stdout)
        if b".incbin" in text:
            return _cannot("the assembler reads a file that only it can name"), {}
        gpu = re.findall(r"-D__CUDA_ARCH(?:_FEAT_SM|_SPECIFIC__=|__=)(\w+)", step)
        texts["-".join(gpu) or "host"] = hashlib.sha256(text).hexdigest()[:16]
    if not texts:
        return _cannot("nvcc lists no step that preprocesses"), {}
    return running.Done([], 0), texts


def _msvc_texts(call: Call, config: Config) -> Iterator[tuple[str, running.Done]]:
    for step in msvc.preprocessing_steps(call, config):
        yield step, subprocess.run(step, capture_output=True)


def _gcc_texts(call: Call, config: Config) -> Iterator[tuple[str, running.Done]]:
    with running.watched(call, config, is_cached=False) as (env, folder):
        done, steps = _gcc_steps(call, env, config)
        for step in steps:
            command = f"{step} -P -o {folder}/text"
            done = subprocess.run(command, shell=True, env=env, capture_output=True)
            if done.returncode:
                break
            with open(f"{folder}/text", "rb") as file:
                yield step, running.Done(command, 0, file.read())
    if done.returncode:
        yield "", done


def _gcc_steps(call: Call, env: dict[str, str], config: Config) -> tuple[running.Done, list[str]]:
    """Command lines that preprocess, after nvcc's answer if it had to be asked for them."""
    words = [f"{host.folder_of(config)}/{call.tool}", *call.without("o").words(config)]
    if call.tool != "nvcc":
        step = f"{shlex.join(words)} -E"
        if call.has("MD", "MMD") and not call.has("MF"):
            step += f" -MF {shlex.quote(os.path.splitext(call.output)[0])}.d"
        return running.Done([], 0), [step]
    words[0] = config["tools"]["nvcc"]
    done = subprocess.run([*words, "--dryrun"], env=env, capture_output=True)
    kind = "-E" if call.has_cuda else "-c"
    listed = re.findall(rf'(?m)^#\$ (.* {kind} -x .*) -o "[^"]*" *$', os.fsdecode(done.stderr))
    return done, [f"{step} -E" for step in listed if call.sources[0] in step]


def _cannot(reason: str) -> running.Done:
    return running.Done([], 1, b"", f"error: This cannot be rehearsed, as {reason}.\n".encode())


def _link(call: Call, contents: dict[str, str], config: Config) -> running.Done:
    options = []
    for each in call.without("x", "MD", "MMD", "MF", "MT", "MP", "dlto", "lto").options:
        if each.name == INPUT and each.value in contents:
            path = f"{config['work']}/tmp/{contents[each.value]}.o"
            _write_object(path, contents[each.value], config)
            each = Option(INPUT, path, (path,))
        options.append(each)
    words = ["-Wl,--unresolved-symbols=ignore-all"] if call.phase == "link" else []
    if call.tool == "nvcc":
        words = ["-nodlink", *(word.replace("-Wl,", "-Xlinker=") for word in words)]
    return running.run(call.having([*options, *(Option(w, "", (w,)) for w in words)]), config)


def _link_placeholder(call: Call, content: str, config: Config) -> running.Done:
    """Such a program cannot say that it was run, so a build that makes one is taken to run it."""
    if call.phase == "link" and not call.has("shared"):
        report(config, RAN, _MARK + content)
    paths = [call.output]
    if call.has("shared"):
        paths.append(call.last("implib") or f"{os.path.splitext(call.output)[0]}.lib")
    for path in paths:
        _write_object(path, content, config)
    return running.Done([], 0)


def _named_files(call: Call, config: Config) -> list[str]:
    """Those that the build may have made, other than sources."""

    def given(flag: str) -> list[str]:
        to_linker = (word[2:] for word in call.linker_words if word.startswith(f"-{flag}"))
        return ",".join([*call.values(flag), *to_linker]).split(",")

    searched = os.environ.get("LIB" if ON_WINDOWS else "LIBRARY_PATH", "").split(os.pathsep)
    folders, names = [*given("L"), *searched], given("l")
    files = [n for name in names for n in (f"lib{name}.a", f"lib{name}.so", name.lstrip(":"))]
    if ON_WINDOWS:
        files = [*(f"{name}.lib" for name in names), *filter(is_linkable, call.values(INPUT))]
    found = [*call.named_files, *(f"{folder}/{name}" for name in files for folder in folders)]
    ours = (path for path in found if os.path.isfile(path) and path not in call.sources)
    skipped = (f"{config['cache']}/toolchains/", f"{config['cache']}/envs/")
    return [path for path in ours if not real_path(path).startswith(skipped)]


def _timeless_hash(path: str) -> str:
    """ar writes the time into the header of each member."""
    with open(path, "rb") as file:
        return hashlib.sha256(re.sub(rb"\d{10}  (?=[\d ]{30}`\n)", b"", file.read())).hexdigest()


def mark_of(identity: str) -> str:
    """That of a compile's placeholder, in a rehearsal that goes by names."""
    return _hash(identity)


def marks_in(path: str) -> list[str]:
    """Those of the placeholders that a file is made of."""
    with open(path, "rb") as file:
        return [mark.decode() for mark in PLACEHOLDER.findall(file.read())]


def _write_object(path: str, content: str, config: Config) -> None:
    if ON_WINDOWS:
        msvc.write_placeholder(path, json.dumps([RAN, _MARK + content]))
        return
    if config["rehearsal"] != "headers":
        _compile_object(path, content, config)
        return
    # Nothing is compared, so one object serves for all.
    blank = f"{config['work']}/blank.o"
    if not os.path.exists(blank):
        _compile_object(f"{blank}.{os.getpid()}", "", config)
        os.replace(f"{blank}.{os.getpid()}", blank)
    with open(blank, "rb") as source, open(path, "wb") as copy:
        copy.write(source.read())


def _compile_object(path: str, content: str, config: Config) -> None:
    text = _OBJECT.format(
        journal=f"{config['work']}/{JOURNAL_FILE}", kind=RAN, mark=_MARK + content
    )
    command = [config["tools"]["gcc"], "-fPIC", "-x", "c", "-c", "-", "-o", path]
    subprocess.run(command, input=text.encode(), check=True)


def _hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
