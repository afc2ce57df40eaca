"""Distil without the teacher: store its outputs once with `Pipeline.record`, and `Pipeline.replay` them."""

from shardline.distill.targets import dense, loss
from shardline.distill.writer import Writer
from shardline.sources.teacher import Store, TinyViTStore
from shardline.stages.distill import Mixup
from shardline.stages.distill.tags import seed

__all__ = ["Mixup", "Store", "TinyViTStore", "Writer", "dense", "loss", "seed"]
