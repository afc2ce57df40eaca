"""Train an image classifier with Ray Train. If a worker fails, the run goes on from the latest checkpoint.

    python examples/train_ray.py "$PWD/data/train-{0000..0003}.tar" --workers 2

The shards hold `jpg` and `cls`, and are indexed (shardline index URLS). Workers run in folders of their own,
so give a URL or an absolute path.
"""

import argparse
import tempfile
from pathlib import Path

import ray.train
import ray.train.torch
import torch
from torch import nn

import shardline as sl


def report(parts, step):
    """Every rank reports. The pipeline is countable, so rank 0's checkpoint restores them all."""
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = None
        if ray.train.get_context().get_world_rank() == 0:
            state = {name: part.state_dict() for name, part in parts.items()} | {"step": step}
            torch.save(state, Path(folder) / "state.pt")
            checkpoint = ray.train.Checkpoint.from_directory(folder)
        ray.train.report({"step": step}, checkpoint)


def train(config):
    batches = config["batches"].to_device(ray.train.torch.get_device(), normalize="imagenet")
    model = ray.train.torch.prepare_model(nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, 1000)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    parts, step = {"model": model, "optimizer": optimizer, "data": batches}, 0
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            state = torch.load(Path(folder) / "state.pt", map_location="cpu")
        step = state["step"]
        for name, part in parts.items():
            part.load_state_dict(state[name])

    for epoch in range(batches.epoch, 3):
        batches.set_epoch(epoch)
        for images, labels in batches:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            step += 1
            if step % 5 == 0:
                report(parts, step)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shards")
    parser.add_argument("--output", type=Path, default=Path("checkpoints"))
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--gpu", action="store_true")
    args = parser.parse_args(arguments)

    # Built here and pickled. Each worker's copy finds its rank when it is first read.
    batches = (
        sl.shards(args.shards)
        .shuffle(1000)
        .decode(jpg=sl.image.random_resized_crop(16, flip=True))
        .to_tuple("jpg", "cls")
        .batched(4)
        .parallel(2)
    )
    ray.train.torch.TorchTrainer(
        train,
        train_loop_config={"batches": batches},
        scaling_config=ray.train.ScalingConfig(num_workers=args.workers, use_gpu=args.gpu),
        run_config=ray.train.RunConfig(
            storage_path=str(args.output.resolve()), failure_config=ray.train.FailureConfig(max_failures=1)
        ),
    ).fit()


if __name__ == "__main__":
    main()
