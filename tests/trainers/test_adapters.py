"""An adapter says so when its framework no longer has what it relies on."""

import pkgutil

import pytest
import torch
from torch.utils.data import DataLoader

import shardline as sl
from shardline.adapters import accelerate, lightning, ray_train, transformers

pytestmark = pytest.mark.trainers

ADAPTERS = [accelerate.Accelerate, lightning.Lightning, ray_train.RayTrain, transformers.Transformers]
RELIED_ON = [
    (package, f"{package}.{module}", name)
    for adapter in ADAPTERS
    for package in adapter.packages
    for module, names in adapter.relies_on.items()
    for name in names
]


def called_from(package, function):
    return eval("function()", {"__name__": f"{package}.somewhere", "function": function})


@pytest.mark.parametrize(("package", "module", "name"), RELIED_ON)
def test_a_name_that_has_gone_is_an_error(package, module, name, monkeypatch):
    loader = DataLoader(sl.dataset(range(4)), batch_size=None)
    assert called_from(package, lambda: len(loader)) == 4
    *owner, attribute = name.split(".")
    owner = pkgutil.resolve_name(f"{module}:{''.join(owner)}")

    class Gone:
        def __get__(self, *_):
            raise AttributeError(attribute)

    if isinstance(owner, type):
        monkeypatch.setattr(owner, attribute, Gone())
    else:
        monkeypatch.delattr(owner, attribute)
    with pytest.raises(sl.UsageError, match=f"relies on {module}.{name}, which version .* lacks"):
        called_from(package, lambda: len(loader))
    assert len(loader) == 4


def test_an_attribute_that_lightning_has_renamed_is_an_error(monkeypatch):
    import lightning.pytorch as pl
    from lightning.pytorch.loops.fit_loop import _FitLoop

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, batch):
            return self.weight * batch.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    start = _FitLoop.on_advance_start

    def on_advance_start(self):
        del self.epoch_progress.current.started
        monkeypatch.delattr(type(self.epoch_progress.current).__mro__[1], "started")
        start(self)

    monkeypatch.setattr(_FitLoop, "on_advance_start", on_advance_start)
    trainer = pl.Trainer(
        max_epochs=1, accelerator="cpu", logger=False, enable_checkpointing=False, enable_progress_bar=False
    )
    with pytest.raises(sl.UsageError, match="relies on the attribute 'started'"):
        trainer.fit(Model(), sl.dataset(range(8)).batched(2))
