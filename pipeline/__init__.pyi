from collections.abc import Callable

from shardline import formats as formats
from shardline.builders.generated import generate as generate
from shardline.builders.generated import iterable as iterable
from shardline.builders.generated import reader as reader
from shardline.builders.memory import dataset as dataset
from shardline.builders.memory import tensors as tensors
from shardline.builders.mixtures import concat as concat
from shardline.builders.mixtures import interleave as interleave
from shardline.builders.mixtures import mix as mix
from shardline.builders.shards import mock as mock
from shardline.builders.shards import shards as shards
from shardline.config import from_config as from_config
from shardline.engine.merging import merge_states as merge_states
from shardline.pipeline import Pipeline as Pipeline
from shardline.sampler import Sampler as Sampler
from shardline.sources import audio as audio
from shardline.sources import image as image
from shardline.sources import video as video
from shardline.sources.errors import DataError as DataError
from shardline.sources.errors import LimitError as LimitError
from shardline.sources.errors import NotFoundError as NotFoundError
from shardline.sources.errors import ReadError as ReadError
from shardline.sources.errors import ShardlineError as ShardlineError
from shardline.sources.errors import ShardlineWarning as ShardlineWarning
from shardline.sources.errors import StaleIndexError as StaleIndexError
from shardline.sources.errors import StateError as StateError
from shardline.sources.errors import UsageError as UsageError
from shardline.sources.errors import WorkerError as WorkerError
from shardline.sources.limits import Limits as Limits
from shardline.sources.shards import RandomAccess as random_access
from shardline.sources.shards import ShardWriter as ShardWriter
from shardline.sources.shards import build_index as build_index
from shardline.sources.storage import Cache as Cache
from shardline.sources.storage import Transport as Transport
from shardline.sources.storage.lazy import LazyFile as LazyFile
from shardline.sources.tar import split_name as split_name
from shardline.stages import PipelineStage as PipelineStage
from shardline.stages.base.randomness import rng as rng

from . import distill as distill
from . import stages as stages
from . import testing as testing
from . import tools as tools
from . import trainers as trainers

__version__: str
_HOMES: dict[str, str]
_FORMATS: str

lines: Callable[..., Pipeline]
jsonl: Callable[..., Pipeline]
parquet: Callable[..., Pipeline]
records: Callable[..., Pipeline]
__all__ = [
    "Cache",
    "DataError",
    "LazyFile",
    "LimitError",
    "Limits",
    "NotFoundError",
    "Pipeline",
    "PipelineStage",
    "ReadError",
    "Sampler",
    "ShardWriter",
    "ShardlineError",
    "ShardlineWarning",
    "StaleIndexError",
    "StateError",
    "Transport",
    "UsageError",
    "WorkerError",
    "audio",
    "build_index",
    "concat",
    "dataset",
    "distill",
    "from_config",
    "generate",
    "image",
    "interleave",
    "iterable",
    "jsonl",
    "lines",
    "merge_states",
    "mix",
    "mock",
    "parquet",
    "random_access",
    "reader",
    "records",
    "rng",
    "shards",
    "split_name",
    "stages",
    "tensors",
    "testing",
    "tools",
    "trainers",
    "video",
]
tokens: Callable[..., Pipeline]
mds: Callable[..., Pipeline]
tfrecords: Callable[..., Pipeline]
csv: Callable[..., Pipeline]
files: Callable[..., Pipeline]
