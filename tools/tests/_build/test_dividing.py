"""How files are divided among shards, and how progress is counted. Nothing is compiled."""

import json
import random
import sys
import time
from collections import Counter

import pytest

from wheelmill._base.calls import Reporter
from wheelmill._base.errors import InputError, OutOfTime
from wheelmill._base.process import run
from wheelmill._base.units import parse_duration
from wheelmill._build.compile.journal import Journal
from wheelmill._build.compile.portion import Portion, Shard
from wheelmill._build.compile.progress import Tally
from wheelmill._build.compile.sccache import with_room_for
from wheelmill._build.compile.shards import Compile, costs, divide, in_order
from wheelmill._project.compile_times import TIMES_FILE, write_times


def compile_of(name, size, *headers):
    return Compile(f"{name}\thash", name.endswith(".cu") * 2, True, ((name, size), *headers))


def loads_of(prices, owners):
    loads = Counter()
    for identity, number in owners.items():
        loads[number] += prices[identity]
    return loads


@pytest.mark.parametrize("seed", range(20))
def test_no_share_is_much_longer_than_it_must_be_and_all_shards_agree(seed):
    chance = random.Random(seed)
    total = chance.randint(1, 12)
    prices = {f"{n}.cu": chance.paretovariate(1) for n in range(chance.randint(1, 200))}
    owners = divide(prices, total, seed)
    assert owners.keys() == prices.keys() and set(owners.values()) <= set(range(1, total + 1))
    assert divide(dict(chance.sample(list(prices.items()), len(prices))), total, seed) == owners
    # A share passes the mean by no more than its last and cheapest file.
    for number, load in loads_of(prices, owners).items():
        cheapest = min(prices[name] for name in owners if owners[name] == number)
        assert load - cheapest <= sum(prices.values()) / total


def test_a_huge_file_gets_a_shard_to_itself_and_so_does_one_with_a_huge_header_of_its_own():
    common = ("common.cuh", 3_000_000)
    files = [compile_of(f"small{n}.cu", 2000, common) for n in range(20)]
    files += [compile_of("huge.cu", 2_000_000, common)]
    files += [compile_of("wrapper.cu", 50, common, ("tables.inl", 2_000_000))]
    sizes = Counter((owners := divide(costs(files, {}), 4)).values())
    assert sizes[owners["huge.cu\thash"]] == sizes[owners["wrapper.cu\thash"]] == 1


def test_a_shard_starts_with_its_dearest_file_and_gives_it_threads_if_the_memory_allows():
    own = {compile_of(name, 1): cost for name, cost in (("a.cu", 2), ("b.cu", 9), ("c.cpp", 3))}
    assert list(in_order(own, 2, 8).items()) == [
        ("b.cu\thash", 2),
        ("c.cpp\thash", 1),
        ("a.cu\thash", 1),
    ]
    assert set(in_order(own, 2, 2).values()) == {1}


def test_measured_times_count_before_sizes_and_give_a_new_file_its_scale():
    files = [compile_of(name, 100) for name in ("slow.cu", "quick.cu", "new.cu")]
    prices = costs(files, {"slow.cu": 290, "quick.cu": 10, "deleted.cu": 1000})
    assert list(prices.values()) == pytest.approx([580, 20, 300])


@pytest.mark.parametrize("text", ["90m", "1.5h", "1h30m", " 1 H 30 min ", "5400s", "90 minutes"])
def test_a_time_is_read_as_people_write_it(text):
    assert parse_duration(text) == 5400


@pytest.mark.parametrize("text", ["", "90", "0h", "-1h", "1:30", "1h30", "1,5h", "5ms", "h"])
def test_a_time_that_could_mean_two_things_is_refused(text):
    with pytest.raises(InputError, match="with its unit"):
        parse_duration(text)


def test_a_shard_is_read_as_people_write_it():
    assert set(map(Shard.parse, ("2/4", " 2 / 4", "2 of 4", "2-of-4", "02/04"))) == {(2, 4)}


def test_only_a_shard_minds_a_damaged_file_of_times(tmp_path):
    write_times(tmp_path, {"demo": {"a.cu": 3}})
    assert Portion.of("1/2", None, tmp_path, tmp_path).times == {"demo": {"a.cu": 3}}
    (tmp_path / TIMES_FILE).write_text('{"schema": 1, "packages": {"demo": {"a.cu": -3}}}')
    assert Portion.of(None, "1h", tmp_path, tmp_path).times == {}
    with pytest.raises(InputError, match=r"compile-times\.json is damaged"):
        Portion.of("1/2", None, tmp_path, tmp_path)


def test_a_store_grows_by_the_shares_that_it_takes():
    assert with_room_for({"SCCACHE_CACHE_SIZE": "1M"}, 2**21) == {"SCCACHE_CACHE_SIZE": "3073K"}


def test_a_deadline_ends_a_tool_and_spares_one_that_is_done():
    with pytest.raises(OutOfTime):
        sleep = [sys.executable, "-c", "import time; time.sleep(600)"]
        run(sleep, what="Sleeping", deadline=time.monotonic() + 0.1)
    done = run(
        [sys.executable, "-c", "print(1)"], what="Printing", deadline=time.monotonic() + 1e99
    )
    assert done == "1\n"


def journal_of(planned=(), **seconds):
    journal = Journal("demo", Reporter())
    journal.lines["planned"] |= set(planned)
    for stem, each in seconds.items():
        journal.add("timed", json.dumps([f"{stem}.cu", f"{stem}.o", each, 1, True]))
    return journal


def test_progress_comes_from_setuptools_or_ninja_or_else_is_a_guess(tmp_path):
    names = [f"{stem}.cu" for stem in "abcdef"]
    planned = Tally(jobs=2).text(journal_of(names, a=None, b=60), tmp_path)
    assert planned == "2 files done, 4 left, about 2 min 00 s to go"

    (ninja := Tally()).see("[1/101] Building CUDA object a.o")
    assert ninja.text(journal_of(a=60), tmp_path) == "1 file done, 100 left, about 1 h 40 min to go"
    assert ninja.text(journal_of(), tmp_path) == "1 of 101 steps done"

    for name in (*names, "notes.txt"):
        (tmp_path / name).touch()
    guess = Tally().text(journal_of(a=10), tmp_path)
    assert guess == "1 file done, perhaps 5 left, about 50.0 s to go"


def test_an_estimate_uses_earlier_times_and_leaves_out_what_is_kept(tmp_path):
    tally = Tally(times={"a.cu": 1000, "b.cu": 15}, kept={"a.cu"}, gpus=2)
    text = tally.text(journal_of(["a.cu", "b.cu"]), tmp_path)
    assert text == "0 files done, 2 left, about 30.0 s to go"
