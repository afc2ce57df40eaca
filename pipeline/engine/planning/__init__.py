"""From stages and a layout to a plan. Nothing here does I/O."""
