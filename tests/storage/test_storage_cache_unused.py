import warnings

import pytest
from faulty_http import serve

import shardline as sl

CASES = {
    "local": (lambda path, url, cache: sl.lines(path, cache=cache), "local=True"),
    "command": (lambda path, url, cache: sl.lines(f"pipe:cat {path}", cache=cache), "command"),
    "two local sources": (lambda path, url, cache: sl.concat([sl.lines(path, cache=cache)] * 2), "local=True"),
    "too small": (lambda path, url, cache: sl.lines(url, cache=sl.Cache(cache, 50)), "counts bytes"),
    "no version": (
        lambda path, url, cache: sl.lines(url, cache=cache, transport=sl.Transport(version_by="size")),
        "not cached",
    ),
    "asked for": (lambda path, url, cache: sl.lines(path, cache=sl.Cache(cache, local=True)), None),
    "local and remote": (lambda path, url, cache: sl.lines([path, url], cache=cache), None),
    "one for all": (lambda path, url, cache: sl.concat([sl.lines(u, cache=cache) for u in (path, url)]), None),
}


@pytest.mark.parametrize("case", CASES)
def test_a_cache_that_keeps_nothing_says_so_once(tmp_path, case):
    build, expected = CASES[case]
    (tmp_path / "a.txt").write_text("one\ntwo\n")
    with serve(tmp_path) as server, warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        pipeline = build(tmp_path / "a.txt", f"{server.url}/a.txt", tmp_path / "cache")
        for _ in range(2):
            assert set(pipeline) == {"one", "two"}
            pipeline.close()
    said = [str(warning.message) for warning in seen if warning.category is sl.ShardlineWarning]
    assert [expected in message for message in said] == [True] * bool(expected)
    assert bool(list(tmp_path.glob("cache/*/*/*/*/*"))) == (not expected)
