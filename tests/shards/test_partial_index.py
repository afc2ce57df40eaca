import json

import pytest
from shard_samples import everything, make, opened, write, write_plain

from shardline.sources.errors import ShardlineWarning, UsageError
from shardline.sources.shards import build_index, manifest


@pytest.mark.filterwarnings("error")
def test_a_neighbours_index_is_not_ours(tmp_path):
    path = write_plain(tmp_path / "val.tar", make(2))
    write(tmp_path / "train-%d.tar", make(4))
    assert everything(opened(path)) == make(2)


@pytest.mark.parametrize("has_manifest", [True, False])
def test_a_missing_shard_is_called_missing(tmp_path, has_manifest):
    write(tmp_path / "%d.tar", make(4), max_count=2)
    if not has_manifest:
        (tmp_path / manifest.NAME).unlink()
    urls = f"{tmp_path}/{{0,7,1}}.tar"
    with pytest.warns(ShardlineWarning, match=r"7\.tar is missing") as seen:
        opened(urls)
    assert len(seen) == 1
    build_index(tmp_path, out=tmp_path / "index")
    with pytest.raises(UsageError, match=r"7\.tar is missing"):
        opened(urls, index=tmp_path / "index")


@pytest.mark.filterwarnings("error")
def test_counts_are_no_index(tmp_path):
    paths = [write_plain(tmp_path / name / "0.tar", make(2)) for name in "abc"]
    for path in paths[:2]:
        (path.parent / "sizes.json").write_text(json.dumps({"0.tar": 2}))
    assert opened(paths[:2]).known == "counts"
    with pytest.warns(ShardlineWarning, match="Only part of this dataset is counted"):
        assert opened(paths).known == "nothing"
