"""From a catalog of parts to the samples of one lane."""
