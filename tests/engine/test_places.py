"""What `parallel(mode="ray")` does short of Ray itself: the plan, and the fetching of places."""

import io
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pytest
from shardsets import make_shards

import shardline as sl
from shardline.engine.running import places, pools
from shardline.engine.running.executors import Remote, Task
from shardline.stats import _advice
from shardline.workers.actors import Message


class InProcess(Remote):
    """Sends each task through its pickle, and fetches its samples here."""

    def __init__(self, parallel, plan, buffers):
        super().__init__(0, parallel, plan, "ray")
        stages, _, _ = self._set_up.args
        self.runner = pools.Runner(stages, buffers, seeds_globals=True)

    def submit(self, program, items):
        catalogs = {at.origin.catalog_id: at.catalog for at in places.addresses_in(items)}
        items, fetches = places.fetched(Message.of(items).opened(), lambda at: catalogs[at.origin.catalog_id])
        outcome = self.runner.run(program, items)
        outcome.fetches = fetches
        return Task(outcome)


@pytest.fixture
def without_ray(monkeypatch):
    monkeypatch.setattr(pools, "OnRay", InProcess)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("places")
    make_shards(folder / "a", [9, 0, 14])
    make_shards(folder / "b", [10], first=100)
    make_shards(folder / "bare", [5], index=False)
    for number in range(11):
        (path := folder / "loose" / f"c{number % 2}" / f"{number}.txt").parent.mkdir(parents=True, exist_ok=True)
        path.write_text(str(number))
    return folder


def drawn(sample):
    sample["draw"] = int(sl.rng().integers(1000)) + sample.get("draw", 0)
    return sample


def odd(sample):
    return sample["cls"] % 2


def two(data):
    return {name: sl.shards(str(data / name)) for name in "ab"}


PIPELINES = {
    "samples": lambda d: sl.shards(str(d / "a")).shuffle(7).decode().map(drawn),
    "padded": lambda d: sl.shards(str(d / "a")).shuffle(7).decode().map(drawn).batched(5, pad=True),
    "collate only": lambda d: sl.shards(str(d / "a")).batched(5, pad=True),
    "filtered": lambda d: sl.shards(str(d / "a")).shuffle(7).decode().select(odd).batched(3),
    "lanes": lambda d: sl.shards(str(d / "a"), lanes=3).shuffle(4).decode().batched(6),
    "cycles": lambda d: sl.shards(str(d / "b")).shuffle(4).repeat(3).decode().map(drawn).batched(16),
    "copies": lambda d: sl.shards(str(d / "a")).repeat_samples(2).decode().map(drawn).batched(8),
    "mixed": lambda d: sl.mix(two(d), {"a": 1, "b": 2}).shuffle(5).decode().batched(4),
    "loose": lambda d: sl.files(str(d / "loose")).shuffle(5).decode().map(drawn).batched(4),
    "subset": lambda d: sl.files(str(d / "loose")).where(lambda columns: columns["cls"] == 1).decode().batched(2),
}


def explained(pipeline):
    with redirect_stdout(io.StringIO()) as text:
        pipeline.explain()
    return text.getvalue()


def record(pipeline):
    return [(repr(item), json.dumps(pipeline.state_dict())) for item in pipeline]


@pytest.mark.parametrize("name", PIPELINES)
def test_places_give_the_same_items_and_states(without_ray, data, name):
    expected = record(plain := PIPELINES[name](data))
    pipeline = PIPELINES[name](data).parallel(2, mode="ray")
    assert "(sends places)" in explained(pipeline) and "2 Ray actors" in explained(pipeline)
    assert record(pipeline) == expected
    pipeline.load_state_dict(json.loads(expected[0][1]))
    plain.load_state_dict(json.loads(expected[0][1]))
    assert record(pipeline) == record(plain) != []


@pytest.mark.filterwarnings("ignore:The 2 ranks may end")
def test_places_go_on_at_another_world_size(without_ray, data):
    def rest(finish):
        def rank(number, size):
            samples = sl.shards(str(data / "a"), rank=number, world_size=size).shuffle(5)
            return finish(samples.decode().select(odd).batched(2))

        states = []
        for number in range(2):
            next(batches := iter(pipeline := rank(number, 2)))
            states.append(pipeline.state_dict())
            batches.close()
        (pipeline := rank(0, 1)).load_state_dict(sl.merge_states(states))
        return record(pipeline)

    assert rest(lambda batches: batches.parallel(2, mode="ray")) == rest(lambda batches: batches) != []


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda d: sl.shards(str(d / "bare")), "only indexed"),
        (lambda d: sl.shards(str(d / "a"), on_error="skip"), "a skip moves"),
        (lambda d: sl.shards(str(d / "a")).compose(lambda samples: (yield from samples)), "a stage in the caller"),
    ],
    ids=["no index", "skips", "generator"],
)
def test_explain_says_why_bytes_are_sent(without_ray, data, make, why):
    pipeline = make(data).decode().batched(4).parallel(2, mode="ray")
    (row,) = [line for line in explained(pipeline).splitlines() if "(sends" in line]
    assert "(sends bytes)" in row and why in row
    assert record(pipeline) == record(make(data).decode().batched(4))


def damaged(folder):
    (path,) = make_shards(folder, [12])
    content = bytearray(Path(path).read_bytes())
    content[6 * 1024 : 6 * 1024 + 200] = b"x" * 200
    Path(path).write_bytes(content)
    return path


def test_a_lost_sample_is_replaced_and_counted(without_ray, tmp_path):
    path = damaged(tmp_path)
    plain, pipeline = (sl.shards(path, on_error="replace").decode().batched(4, pad=True) for _ in range(2))
    pipeline = pipeline.parallel(2, mode="ray")
    assert "(sends places)" in explained(pipeline)
    assert record(pipeline) == record(plain)
    assert pipeline.stats().stages[0].skips == plain.stats().stages[0].skips > 0


def test_a_lost_sample_is_raised_after_the_batches_before_it(without_ray, tmp_path):
    batches = iter(sl.shards(damaged(tmp_path)).decode().batched(4).parallel(2, mode="ray"))
    assert next(batches)["cls"].tolist() == [0, 1, 2, 3]
    with pytest.raises(sl.DataError, match=r"s-000\.tar"):
        next(batches)


@pytest.fixture
def listing(tmp_path, monkeypatch):
    """One that names files in the home folder. Another node's home is `there`."""
    for home, text in ("here", "ours"), ("there", "another's"):
        (tmp_path / home).mkdir()
        for name in "ab":
            (tmp_path / home / f"{name}.txt").write_text(text)
    (tmp_path / "home").symlink_to("here")
    (tmp_path / "list.csv").write_text("path,label\na.txt,0\nb.txt,1\n")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    return lambda **options: sl.files(str(tmp_path / "list.csv"), root=str(tmp_path / "home"), **options)


def go_to_another_node(folder):
    (folder / "home").unlink()
    (folder / "home").symlink_to("there")


@pytest.mark.parametrize("form", ["~/a.txt", "file://localhost{}/home/a.txt", "file://{}/home/%61.txt"])
def test_every_form_of_a_path_has_a_stamp(listing, tmp_path, form):
    ours = places.stamp(url := form.format(tmp_path))
    go_to_another_node(tmp_path)
    assert None is not ours != places.stamp(url)


@pytest.mark.parametrize("lazy", [None, ["txt"]], ids=["whole", "lazy"])
def test_a_node_that_shares_a_listing_refuses_its_own_files(without_ray, listing, tmp_path, lazy):
    pipeline = listing(lazy=lazy).map(lambda sample: bytes(sample["txt"])).parallel(1, mode="ray")
    assert list(pipeline) == [b"ours"] * 2
    go_to_another_node(tmp_path)
    with pytest.raises(sl.DataError, match=r"a\.txt"):
        list(pipeline)


def test_the_advice_of_stats_is_about_the_cluster(data):
    stages = sl.shards(str(data / "b")).map(drawn).parallel(64, mode="ray").stages
    assert "parallel(64) if the Ray cluster" in _advice(stages, len(stages) - 2, None, False)
    assert "ray status" in _advice(stages, len(stages) - 1, None, False)


def test_a_config_takes_the_mode(data):
    config = {"version": 1, "shards": str(data / "a"), "stages": ["decode", {"parallel": 3, "mode": "ray"}]}
    assert "3 Ray actors" in explained(sl.from_config(config))


def test_the_number_of_workers_is_required():
    with pytest.raises(sl.UsageError, match="how many workers"):
        sl.mock(1, 4).map(abs).parallel(mode="ray")


def test_without_ray_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ImportError, match=r"pip install 'shardline\[ray\]'"):
        list(sl.mock(1, 4).map(abs).parallel(2, mode="ray"))
