"""Stages: descriptions, which `shardline.engine` runs. A stage's fluent method on `Pipeline` explains it.

Only those in `__all__` are public. The others are reached through their methods alone.
"""

from shardline.stages.base.source import RepeatSamples as RepeatSamples
from shardline.stages.base.source import ResampleShards, ShuffleShards, SplitByWorker
from shardline.stages.base.stage import PipelineStage, SampleStage, WindowStage
from shardline.stages.batch import Batch, Unbatch
from shardline.stages.buckets import BatchBy, Bucket
from shardline.stages.decode import Decode
from shardline.stages.device import ToDevice
from shardline.stages.distill import MixPairs, Pair, RecordTeacher, ReplayTeacher
from shardline.stages.epochs import EndTogether, Repeat, Slice, WithEpoch, WithLength
from shardline.stages.frames import EpisodeWindows, SampleWindows
from shardline.stages.inputs.indices import Mock
from shardline.stages.inputs.shards import ListShards, ReadTar
from shardline.stages.mixtures import Concat, Interleave, Mix
from shardline.stages.parallel import Parallel
from shardline.stages.ranks import SplitByRank
from shardline.stages.samples import Compose, FlatMap, Map, MapDict, MapTuple, Rename, Select, ToTuple
from shardline.stages.shuffle import Shuffle
from shardline.stages.subset import Subset
from shardline.stages.tables import Weigh as Weigh
from shardline.stages.text import Pack, PackWhole, Tokenize, Varlen

__all__ = [
    "Batch",
    "BatchBy",
    "Bucket",
    "Compose",
    "Concat",
    "Decode",
    "EndTogether",
    "EpisodeWindows",
    "FlatMap",
    "Interleave",
    "ListShards",
    "Map",
    "MapDict",
    "MapTuple",
    "Mix",
    "MixPairs",
    "Mock",
    "Pack",
    "PackWhole",
    "Pair",
    "Parallel",
    "PipelineStage",
    "ReadTar",
    "RecordTeacher",
    "Rename",
    "Repeat",
    "ReplayTeacher",
    "ResampleShards",
    "SampleStage",
    "SampleWindows",
    "Select",
    "Shuffle",
    "ShuffleShards",
    "Slice",
    "SplitByRank",
    "SplitByWorker",
    "Subset",
    "ToDevice",
    "ToTuple",
    "Tokenize",
    "Unbatch",
    "Varlen",
    "WindowStage",
    "WithEpoch",
    "WithLength",
]
