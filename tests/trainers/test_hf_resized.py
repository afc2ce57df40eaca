"""What the ranks saw in hf_resized_cases.py: two saved after 5 steps and stopped after 7, and three went on."""

from collections import Counter
from pathlib import Path

import pytest
from launching import reports, run, samples, torchrun
from shardsets import make_shards

pytestmark = [pytest.mark.trainers, pytest.mark.timeout(900)]

CASES = Path(__file__).with_name("hf_resized_cases.py")
SIZES = [41, 25, 60, 18, 33, 52]
TOKENS = [number for number in range(sum(SIZES)) if number % 5 for _ in range(1 + number * number % 7)]


@pytest.fixture(scope="module")
def saw(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resized")
    make_shards(folder / "data", SIZES, index=False)
    run([*torchrun(2), CASES, "broken"], folder)
    run([*torchrun(3), CASES, "resumed"], folder)
    return reports(folder)


def trained(saw, until):
    broken, resumed = saw[f"broken {until}"], saw[f"resumed {until}"]
    assert [len(steps) for steps in broken] == [7, 7]
    assert [len(steps) for steps in resumed] == [len(resumed[0])] * 3
    return sorted(samples(broken, 0, 5) + samples(resumed))


def test_until_last_gives_every_token_once(saw):
    assert trained(saw, "last") == TOKENS


def test_until_first_repeats_no_token_and_ends_when_a_rank_runs_out(saw):
    assert Counter(trained(saw, "first")) <= Counter(TOKENS)
    shortest = min(sum(map(bool, steps)) for steps in saw["resumed last"])
    assert saw["resumed first"] == [steps[:shortest] for steps in saw["resumed last"]]
