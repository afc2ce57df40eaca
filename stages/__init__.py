"""Every stage. A stage is a description, which `shardline.engine` runs. Its fluent method on `Pipeline` explains it."""

from shardline.stages.base.source import RepeatSamples, ResampleShards, ShuffleShards, SplitByWorker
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
from shardline.stages.segments import Segments
from shardline.stages.shuffle import Shuffle
from shardline.stages.subset import Subset
from shardline.stages.tables import Join, Weigh, Where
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
    "Join",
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
    "RepeatSamples",
    "ReplayTeacher",
    "ResampleShards",
    "SampleStage",
    "SampleWindows",
    "Segments",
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
    "Weigh",
    "Where",
    "WindowStage",
    "WithEpoch",
    "WithLength",
]
