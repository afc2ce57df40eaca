"""Feed PyTorch from tar shards: every sample exactly once, resumable at any step."""
