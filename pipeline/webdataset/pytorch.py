"""The two PyTorch classes that programs import from here."""

from torch.utils.data import DataLoader, IterableDataset

__all__ = ["DataLoader", "IterableDataset"]
