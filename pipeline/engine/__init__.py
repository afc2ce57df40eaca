"""From a list of stages to a pass over the data, and its state."""
