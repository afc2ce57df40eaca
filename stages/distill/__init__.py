"""The stages that record a teacher's outputs and replay them."""

from shardline.stages.distill.augmenting import RecordTeacher, ReplayTeacher
from shardline.stages.distill.mixing import MixPairs, Mixup, Pair

__all__ = ["MixPairs", "Mixup", "Pair", "RecordTeacher", "ReplayTeacher"]
