"""Per-sample work: fused, seeded, and run in the caller or in a pool."""
