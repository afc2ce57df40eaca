"""What two ranks saw in hf_trainer_cases.py."""

import pytest
from launching import EVERYTHING, check_refused
from trainer_checks import EVEN, check_run, launch, part

pytestmark = [pytest.mark.trainers, pytest.mark.timeout(900)]

SAVED_AT = {"example": 10, "batches": 10, "combined": 10, "last_step": 7, "epoch_end": 7, "accumulating": 11}


@pytest.fixture(scope="module")
def saw(tmp_path_factory):
    return launch("hf_trainer_cases.py", tmp_path_factory.mktemp("transformers"))


@pytest.mark.parametrize("case", SAVED_AT)
def test_epochs_are_exact_and_a_checkpoint_resumes(saw, case):
    check_run(saw[case], SAVED_AT[case])


@pytest.mark.parametrize(("case", "saved_at"), [("unsized", 7), ("unsized_last_step", 5)])
def test_a_pipeline_without_a_length_resumes(saw, case, saved_at):
    check_run(saw[case], saved_at, EVEN)


@pytest.mark.parametrize(
    ("case", "cause"), [("other_batch_size", "had 7 optimizer steps"), ("foreign_checkpoint", "no pipeline's position")]
)
def test_a_checkpoint_that_does_not_fit_is_refused(saw, case, cause):
    check_refused(saw[case], "StateError", cause, "ignore_data_skip=True")


def test_ignore_data_skip_starts_the_epoch_afresh(saw):
    assert saw["afresh"] == [steps[7:18] for steps in part(saw["batches"], "whole")]


@pytest.mark.parametrize("case", ["plain", "plain_workers", "plain_sharded", "evaluated_split"])
def test_a_second_split_is_refused_on_every_rank(saw, case):
    check_refused(saw[case], "UsageError", "only 1 sample in 2", "HFTrainer")


def test_the_plain_trainer_may_do_the_splitting(saw):
    check_run(saw["plain_unsplit"], 7, EVEN)


def test_each_evaluation_holds_each_sample_once(saw):
    assert saw["evaluated"] == [[EVERYTHING] * 2] * 2
