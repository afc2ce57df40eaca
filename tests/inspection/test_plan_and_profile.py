import json
import subprocess
import sys
import time

import pytest

import shardline as sl
from shardline.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::shardline.sources.errors.ShardlineWarning")
COUNTS = [10, 30, 20, 40, 3]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planned")
    for shard, count in enumerate(COUNTS):
        with sl.ShardWriter(str(folder / "s-%d.tar"), append=True) as writer:
            for n in range(count):
                writer.write({"__key__": f"{shard}-{n}", "bin": bytes(20_000)})
    return folder


def real(folder, rank, world_size, size, shuffle=None, epoch=0, drop_last=False, pad=False, **options):
    samples = sl.shards(folder, rank=rank, world_size=world_size, **options)
    pipeline = (samples.shuffle(shuffle) if shuffle else samples).batched(size, drop_last=drop_last, pad=pad)
    pipeline.set_epoch(epoch)
    return list(pipeline)


@pytest.mark.parametrize("known", [{}, {"index": False, "counts": COUNTS}, {"index": False}])
@pytest.mark.parametrize(
    "options", [{}, {"shuffle": 8, "seed": 2, "epoch": 3}, {"shuffle": 8, "lanes": 6, "drop_last": True}, {"pad": True}]
)
def test_a_plan_is_what_the_ranks_do(folder, known, options):
    plan = sl.tools.plan(folder, 3, 4, step=1, rank=2, **known, **options)
    runs = [real(folder, rank, 3, 4, **known, **options) for rank in range(3)]
    assert plan.exact == (known != {"index": False})
    assert plan.keys == runs[2][1]["__key__"]
    for rank, batches in zip(plan.ranks, runs, strict=True):
        samples = sum(len(batch["bin"]) - int(sum(batch.get("__pad__", []))) for batch in batches)
        assert rank.steps == pytest.approx(len(batches), abs=0 if plan.exact else 1)
        assert rank.samples == pytest.approx(samples, abs=0 if plan.exact else 2)
        assert rank.bytes >= samples * 20_000
    if not known:
        assert sum(rank.bytes for rank in plan.ranks) == pytest.approx(
            sum(path.stat().st_size for path in folder.glob("*.tar")), abs=3
        )


def test_warnings(folder):
    def said(*args, **keywords):
        return " ".join(sl.tools.plan(folder, *args, **keywords).warnings)

    assert said(4, 8) == ""
    assert "from 25 to 26 steps" in said(4, 1)
    assert "leaves out 7 of 103" in said(4, 8, drop_last=True)
    assert "921 of 1,024 ranks get no step" in said(1024, 8)
    assert "times the data" in said(16, 2, index=False, counts=COUNTS)
    assert "no counts" in said(5, 8, index=False) and "Rank 3 reads 1.9 times" in said(5, 8, index=False)
    assert "read up to 4 times" in said(4, 8, index=False)
    with pytest.raises(sl.UsageError, match="no step 99"):
        sl.tools.plan(folder, 2, 8, step=99, index=False)


def test_the_plan_command(folder, capsys):
    arguments = ["plan", str(folder), "--world-size", "2", "--batch-size", "3"]
    assert main([*arguments, "--step", "1"]) == 0
    assert capsys.readouterr().out.split() == ["0-3", "0-4", "0-5"]
    assert main([*arguments, "--json"]) == 0
    assert [rank["samples"] for rank in json.loads(capsys.readouterr().out)["ranks"]] == [52, 51]
    assert main([*arguments, "--no-index"]) == 0
    assert "Warning: The shards have no counts" in capsys.readouterr().out


def test_the_profile_command_names_a_slow_map(folder, capsys):
    (config := folder / "slow.yaml").write_text("mock: 0.02\nlength: 4\nstages: [{map: nap}]")
    assert main(["profile", str(config)]) == 2
    assert "--allow" in capsys.readouterr().err
    arguments = ["profile", str(config), "--allow", "nap=time:sleep", "--steps", "9", "--set", "length=5"]
    assert main(arguments) == 0
    assert "Bottleneck: Map(sleep)" in capsys.readouterr().out
    assert main([*arguments, "--json"]) == 0
    assert json.loads(capsys.readouterr().out).items() >= {"steps": 9, "bottleneck": "Map"}.items()


def test_a_profile_names_a_slow_step_and_leaves_the_pipeline_where_it_was(folder):
    pipeline = sl.shards(folder).batched(4)
    state = pipeline.state_dict()
    assert sl.tools.profile(pipeline, steps=4, step_seconds=0.2).stats.bottleneck == "consumer"
    assert pipeline.state_dict() == state
    with pytest.raises(sl.UsageError, match="gave nothing"):
        sl.tools.profile(sl.mock(0, 0).map(time.sleep))


def test_the_commands_load_without_torch():
    modules = ", ".join(
        f"shardline.{package}.{name}" for package in ("cli", "tools") for name in ("plan", "preview", "profile")
    )
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; sys.exit('torch' in sys.modules)"], check=True)
