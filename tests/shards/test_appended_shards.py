import os

import pytest
from shardsets import flat, make_shards, write_tar

import shardline as sl


@pytest.mark.parametrize(("member", "numbers"), [("000002.cls", [0, 1, 2]), ("000001.txt", [0, 1])])
def test_members_that_were_appended_within_the_padding_make_the_index_stale(tmp_path, member, numbers):
    (path,) = make_shards(tmp_path, [2])
    size = os.path.getsize(path)
    write_tar(path, [(member, b"2")], "a")
    assert os.path.getsize(path) == size
    with pytest.raises(sl.StaleIndexError, match="added after its last sample"):
        list(sl.shards(path, on_error="skip"))
    sl.build_index(path)
    samples = list(sl.shards(path))
    assert flat(samples) == numbers and samples[-1][member[-3:]] == b"2"
