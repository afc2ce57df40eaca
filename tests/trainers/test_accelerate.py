"""What two ranks saw in accelerate_cases.py."""

import pytest
from launching import check_epochs, check_refused, check_resume, samples
from trainer_checks import EVEN, check_run, launch, part

pytestmark = [pytest.mark.trainers, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def saw(tmp_path_factory):
    return launch("accelerate_cases.py", tmp_path_factory.mktemp("accelerate"))


def test_the_example_has_exact_epochs_and_resumes(saw):
    check_run(saw["example"], 10)


def test_positions_of_their_own_resume_inside_all_ranks(saw):
    check_run(saw["all_ranks"], 7, EVEN)


def test_rank_0s_own_position_is_refused_by_rank_1(saw):
    check_refused(part(saw["own_positions"], "resumed")[1:], "StateError", "that of rank 0")


@pytest.mark.parametrize("case", ["prepared_pipeline", "unprepared_loader"])
def test_what_accelerate_leaves_alone_has_exact_epochs(saw, case):
    check_epochs(saw[case], 3)


def test_skip_first_batches_gives_the_rest(saw):
    check_resume(part(saw["skipping"], "whole"), part(saw["skipping"], "resumed"), 2)


@pytest.mark.parametrize(
    "case", ["dispatched", "dispatched_batches", "dispatched_workers", "sharded", "sharded_workers", "split_batches"]
)
def test_a_second_split_is_refused_on_every_rank(saw, case):
    check_refused(saw[case], "UsageError", "only 1 sample in 2", "split_by_rank(False)")


@pytest.mark.parametrize("case", ["unsplit_dispatched", "unsplit_sharded", "unsplit_sharded_workers"])
def test_accelerate_may_do_the_splitting(saw, case):
    check_epochs(saw[case], 3, EVEN)


@pytest.mark.parametrize("case", ["stateful", "state_under_its_loader", "resume_under_its_loader"])
def test_a_position_under_its_loader_is_refused(saw, case):
    check_refused(saw[case], "StateError", "reads ahead", "Leave out the DataLoader")


def test_the_drop_in_refuses_a_second_split_too(saw):
    check_refused(saw["dropin"], "UsageError", "only 1 sample in 2", "nodesplitter=None")
    assert samples(saw["dropin_unsplit"], 0, 5) == EVEN
