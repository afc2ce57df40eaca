"""Reads transform objects of torchvision, timm and open_clip into operations that the C code runs."""
