"""What groups of real ranks saw in elastic_cases.py."""

import os
from pathlib import Path

import pytest
from launching import TESTS, check_refused, reports, run
from shardsets import make_shards

pytestmark = pytest.mark.slow

CASES = Path(__file__).with_name("elastic_cases.py")
RELEASED = TESTS.parent / ".tools/released-b23dcc2"
SIZES = [41, 25, 60, 18, 33, 52]
TOKENS = [number for number in range(sum(SIZES)) if number % 5 for _ in range(1 + number * number % 7)]
SHAPES = ["batched first", "batched last", "bucket first", "bucket last"]


def results(folder):
    found = reports(folder)

    def saw(name):
        assert not any(isinstance(rank, str) for rank in found[name]), found[name]
        return found[name]

    return saw


@pytest.fixture(scope="module")
def saw(tmp_path_factory):
    folder = tmp_path_factory.mktemp("elastic")
    make_shards(folder / "data", SIZES, index=False)
    run([CASES, "whole:4", "whole:2", "save:4", "load:2", "load:4", "load_plain:3", "load_plain:5"], folder)
    return results(folder)


@pytest.fixture(scope="module")
def saw_released(tmp_path_factory):
    if not RELEASED.is_dir():
        pytest.skip("`make test-slow` builds the release from git, if this clone has its commit")
    folder = tmp_path_factory.mktemp("released")
    make_shards(folder / "data", SIZES, index=False)
    run([CASES, "save_released:4"], folder, PYTHONPATH=os.pathsep.join([str(RELEASED), str(TESTS)]))
    run([CASES, "load_released:4", "load_released:3"], folder)
    assert reports(folder)["save_released:4 version"] == [1] * 4
    return reports(folder)


def global_batches(ranks, shape):
    """The sorted rows of each step of four ranks. For that, each of two ranks takes two micro-batches."""
    (length,) = {len(steps) for steps in ranks}
    each = 4 // len(ranks) if shape.startswith("bucket") else 1
    return [
        sorted(row for steps in ranks for batch in steps[start : start + each] for row in batch)
        for start in range(0, length, each)
    ]


def tokens(ranks):
    return sorted(token for steps in ranks for batch in steps for row in batch for token in row)


@pytest.mark.parametrize("shape", SHAPES)
def test_two_and_four_ranks_end_together_on_the_same_global_batches(saw, shape):
    four, two = (saw(f"whole:{size} {shape}") for size in (4, 2))
    assert len(four[0]) > 4
    assert global_batches(two, shape) == global_batches(four, shape)
    if shape.endswith("last"):
        assert tokens(four) == TOKENS
    else:
        assert 0 < len(tokens(four)) < len(TOKENS)


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_merged_resume_keeps_the_global_batches(saw, shape, size):
    before, after = zip(*saw(f"save:4 {shape}"))
    whole = global_batches(saw(f"whole:4 {shape}"), shape)
    assert global_batches(before, shape) + global_batches(after, shape) == whole
    assert global_batches(before, shape) + global_batches(saw(f"load:{size} {shape}"), shape) == whole


@pytest.mark.parametrize("group", ["load:2", "load_plain:3", "load_plain:5"])
def test_torchs_checkpoint_of_four_ranks_loads_on_another_number(saw, group):
    before, _ = zip(*saw("save:4 plain"))
    assert tokens(before)
    assert tokens([*before, *saw(f"{group} plain")]) == TOKENS


def test_torchs_checkpoint_gives_as_many_ranks_their_own_batches(saw):
    assert saw("load:4 plain") == [after for _, after in saw("save:4 plain")]


def test_torchs_checkpoint_from_the_release_loads(saw_released):
    before, after = zip(*saw_released["save_released:4 plain"])
    assert saw_released["load_released:4 plain"] == list(after)
    assert tokens(before + after) == TOKENS


def test_the_releases_open_blocks_are_refused_on_another_number_of_ranks(saw_released):
    check_refused(saw_released["load_released:3 plain"], "StateError", "Pack(6)", "keep the world size")
