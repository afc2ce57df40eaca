"""`PipelineStage` and every stage. Each is described by its fluent method on `Pipeline`."""

from shardline.stages.agree import EndTogether
from shardline.stages.batch import Batch, Unbatch
from shardline.stages.buckets import BatchBy, Bucket
from shardline.stages.core.stage import PipelineStage
from shardline.stages.decode import Decode
from shardline.stages.device import ToDevice
from shardline.stages.distill import MixPairs, Pair, RecordTeacher, ReplayTeacher
from shardline.stages.epochs import Repeat, Slice, WithEpoch, WithLength
from shardline.stages.frames import EpisodeWindows, SampleWindows
from shardline.stages.mixing.combination import Concat, Interleave
from shardline.stages.mixing.mix import Mix
from shardline.stages.mock import Mock
from shardline.stages.parallel import Parallel
from shardline.stages.reading.ranks import SplitByRank
from shardline.stages.reading.source import ResampleShards, ShuffleShards, SplitByWorker
from shardline.stages.reading.subset import Subset
from shardline.stages.samples import Compose, FlatMap, Map, MapDict, MapTuple, Rename, Select, ToTuple
from shardline.stages.shards import ListShards, ReadTar
from shardline.stages.shuffle import Shuffle
from shardline.stages.text import Pack, PackWhole, Tokenize, Varlen
from shardline.stages.work.sample_stage import SampleStage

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
    "WithEpoch",
    "WithLength",
]
