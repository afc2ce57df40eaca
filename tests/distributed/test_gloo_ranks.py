"""What four real ranks saw in gloo_cases.py."""

from pathlib import Path

import pytest
from launching import EVERYTHING, SIZES, check_epochs, check_refused, reports, run, samples
from shardsets import make_shards


@pytest.fixture(scope="module")
def saw(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gloo")
    make_shards(folder / "data", SIZES)
    make_shards(folder / "full", [5, 12, 8, 6])
    run([Path(__file__).with_name("gloo_cases.py")], folder)
    return reports(folder)


def test_until_first_stops_with_the_shortest_rank(saw):
    alone, together = zip(*saw["until_first_with_samples_everywhere"])
    assert sorted(map(len, alone)) == [3, 3, 4, 6]
    assert list(together) == [steps[:3] for steps in alone]


def test_until_first_with_a_rank_that_has_nothing(saw):
    assert [] in saw["without_agreement"]
    assert saw["until_first"] == [[]] * 4


def test_until_last_loses_nothing_and_marks_the_repeats(saw):
    assert [len(steps) for steps in saw["until_last"]] == [15] * 4
    real = [[numbers for numbers, repeat in steps if not repeat] for steps in saw["until_last"]]
    assert real == saw["without_agreement"]
    assert samples(real) == EVERYTHING


def test_ranks_that_end_together_resume_at_every_step(saw):
    assert saw["resumed_together"] == [[["first", True]] * 3 + [["last", True]] * 6] * 4


def test_a_missing_rank_times_out(saw):
    check_refused(saw["timeout"][:1], "ShardlineError", "did not hear from every rank within 0.2 s")
    check_refused(saw["leaving_early"][:1], "ShardlineError", "has left its loop early")


def test_the_vote_needs_nothing_of_the_trainers_backend_or_device(saw):
    assert [len(keys) for keys in saw["no_backend"]] == [5] * 4, saw["no_backend"]


@pytest.mark.parametrize("way", ["direct", "agreed"])
def test_the_parts_of_one_model_get_the_same_batches(saw, way):
    ranks = [rank[way] for rank in saw["tensor_parallel"]]
    assert ranks[0] == ranks[1] and ranks[2] == ranks[3]
    assert samples(ranks[::2]) == EVERYTHING


@pytest.mark.parametrize(
    ("case", "odd", "cause"),
    [("other_seed", 2, "the seed is"), ("other_shards", 3, "the data has"), ("other_seed_measured_early", 1, "seed")],
)
def test_ranks_that_disagree_are_an_error(saw, case, odd, cause):
    check_refused([saw[case][odd]], "UsageError", "do not plan the same epoch", cause)
    assert saw[case][:odd] + saw[case][odd + 1 :] == [7] * 3


def test_pipelines_that_only_rank_0_has_raise_no_alarm(saw):
    assert all(isinstance(rank, list) for rank in saw["extra_pipelines_on_rank_0"]), saw["extra_pipelines_on_rank_0"]
    for ranks in zip(*saw["extra_pipelines_on_rank_0"]):
        check_epochs(ranks, 1)


def test_a_length_asked_before_the_group_exists_is_not_kept(saw):
    alone, shared, ranks = zip(*saw["measured_early"])
    assert (alone, shared) == ((27,) * 4, (7,) * 4)
    check_epochs(ranks, 1)


def test_a_spawned_worker_knows_its_rank(saw):
    check_epochs(saw["spawned_workers"], 1)


@pytest.mark.parametrize("case", ["checkpoint_countable", "checkpoint_by_rank", "all_ranks"])
def test_a_checkpoint_restores_a_fresh_pipeline(saw, case):
    assert all(isinstance(rank, list) for rank in saw[case]), saw[case]
    resumed, whole = zip(*saw[case])
    assert resumed == whole
    assert samples(whole) == [number for number in EVERYTHING if number % 5 or case == "checkpoint_countable"]


def test_own_positions_under_a_common_key_are_refused(saw):
    refused = [rank for rank in saw["checkpoint_uncountable"] if isinstance(rank, str)]
    assert len(refused) >= 3
    check_refused(refused, "StateError", "save sl.trainers.AllRanks")
