"""Feed PyTorch from tar shards: every sample exactly once, resumable at any step.

Names are imported on first use, so that the command line and the writers never load torch.
`__init__.pyi` lists them for type checkers.
"""

import importlib
from typing import Any

__version__ = "0.1.0"

# Each name, and where it lives: "module", or "module:attribute". A class in `_FORMATS` stands for its source.
_FORMATS = "sources.formats."
_HOMES = {
    "Pipeline": "pipeline:Pipeline",
    "PipelineStage": "stages:PipelineStage",
    "stages": "stages",
    "shards": "builders.shards:shards",
    "mock": "builders.shards:mock",
    "lines": "sources.formats.lines:Lines",
    "jsonl": "sources.formats.lines:JsonLines",
    "parquet": "sources.formats.tables:Parquet",
    "records": "sources.formats.records:Records",
    "tokens": "sources.formats.tokens:Tokens",
    "mds": "sources.formats.mds:Mds",
    "tfrecords": "sources.formats.tfrecords:TfRecords",
    "csv": "sources.formats.delimited:Csv",
    "files": "sources.formats.loose:LooseFiles",
    "formats": "formats",
    "dataset": "builders.memory:dataset",
    "tensors": "builders.memory:tensors",
    "generate": "builders.generated:generate",
    "iterable": "builders.generated:iterable",
    "reader": "builders.generated:reader",
    "Sampler": "sampler:Sampler",
    "mix": "builders.mixtures:mix",
    "interleave": "builders.mixtures:interleave",
    "concat": "builders.mixtures:concat",
    "merge_states": "engine.merging:merge_states",
    "from_config": "config:from_config",
    "distill": "distill",
    "testing": "testing",
    "tools": "tools",
    "trainers": "trainers",
    "split_name": "sources.tar:split_name",
    "rng": "stages.base.randomness:rng",
    "image": "sources.image",
    "audio": "sources.audio",
    "video": "sources.video",
    "ShardWriter": "sources.shards:ShardWriter",
    "build_index": "sources.shards:build_index",
    "random_access": "sources.shards:RandomAccess",
    "Cache": "sources.storage:Cache",
    "Transport": "sources.storage:Transport",
    "LazyFile": "sources.storage.lazy:LazyFile",
    "Limits": "sources.limits:Limits",
    "ShardlineError": "sources.errors:ShardlineError",
    "DataError": "sources.errors:DataError",
    "LimitError": "sources.errors:LimitError",
    "ReadError": "sources.errors:ReadError",
    "NotFoundError": "sources.errors:NotFoundError",
    "StaleIndexError": "sources.errors:StaleIndexError",
    "StateError": "sources.errors:StateError",
    "UsageError": "sources.errors:UsageError",
    "WorkerError": "sources.errors:WorkerError",
    "ShardlineWarning": "sources.errors:ShardlineWarning",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'shardline' has no attribute {name!r}")
    if _HOMES[name].startswith(_FORMATS):
        return importlib.import_module(f"{__name__}.formats").builder(name)
    module, _, attribute = _HOMES[name].partition(":")
    value = importlib.import_module(f"{__name__}.{module}")
    globals()[name] = getattr(value, attribute) if attribute else value
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
