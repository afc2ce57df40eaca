"""What two ranks saw in lightning_cases.py."""

import pytest
from launching import EVERYTHING, check_epochs, check_refused, check_resume, samples
from trainer_checks import EVEN, check_run, launch, part

pytestmark = [pytest.mark.trainers, pytest.mark.timeout(900)]

SAVED_AT = {
    "example": 10,
    "data_module": 10,
    "reloading": 10,
    "last_step": 7,
    "epoch_end": 7,
    "max_steps": 10,
    "max_steps_epoch_end": 7,
    "accumulating": 11,
    "scheduled": 10,
    "after_validation": 7,
    "after_early_validation": 11,
    "loader_epoch_end": 7,
    "loader_last_step": 7,
    "loader_after_validation": 7,
    "loader_batches": 7,
    "workers_epoch_end": 7,
    "persistent_workers": 7,
    "stateful": 10,
    "stateful_scheduled": 10,
    "stateful_last_step": 7,
    "stateful_workers": 10,
    "stateful_workers_last_step": 7,
}
UNSIZED = {"unsized": 7, "unsized_scheduled": 7, "unsized_last_step": 5, "unsized_epoch_end": 5, "unsized_loader": 5}


@pytest.fixture(scope="module")
def saw(tmp_path_factory):
    return launch("lightning_cases.py", tmp_path_factory.mktemp("lightning"))


@pytest.mark.parametrize("case", SAVED_AT)
def test_epochs_are_exact_and_a_checkpoint_resumes(saw, case):
    check_run(saw[case], SAVED_AT[case])


@pytest.mark.parametrize("case", UNSIZED)
def test_the_batch_that_is_read_ahead_is_not_lost(saw, case):
    check_run(saw[case], UNSIZED[case], EVEN)


def test_each_validation_holds_each_sample_once(saw):
    check_epochs(part(saw["validation"], "trained"), 3)
    validated = part(saw["validation"], "validated")
    assert [samples(validated, start, start + 7) for start in (0, 7, 14)] == [EVERYTHING] * 3


def test_a_loader_that_is_cut_short_still_changes_its_epoch(saw):
    whole = part(saw["data_module"], "whole")
    assert saw["loader_limited"] == [steps[0:3] + steps[7:10] + steps[14:17] for steps in whole]


@pytest.mark.parametrize("case", ["loader_middle", "workers_middle"])
def test_a_plain_loader_refuses_the_middle_of_an_epoch(saw, case):
    check_epochs(part(saw[case], "whole"), 3)
    check_refused(part(saw[case], "resumed"), "StateError", "saved no position", "the pipeline itself")


def test_workers_that_were_read_ahead_refuse_the_middle_of_an_epoch(saw):
    check_refused(part(saw["unsized_workers"], "resumed"), "StateError", "one batch ahead")


def test_batches_beyond_the_loaders_length_are_refused(saw):
    check_refused(saw["workers_batch"], "UsageError", "8 batches in all", "batch_size=None")


def test_rank_0s_own_position_is_refused_by_rank_1(saw):
    check_refused(part(saw["own_positions"], "resumed")[1:], "StateError", "that of rank 0")


@pytest.mark.parametrize(("case", "saved_at"), [("cycled", 6), ("cycled_last_step", 7), ("cycled_epoch_end", 7)])
def test_a_pipeline_that_is_cycled_beside_a_longer_one_resumes(saw, case, saved_at):
    check_resume(part(saw[case], "whole"), part(saw[case], "resumed"), saved_at)


def test_a_loader_with_unequal_steps_is_refused(saw):
    check_refused(saw["unequal_loaders"], "UsageError", "3 batches on some ranks and 2 on others")
