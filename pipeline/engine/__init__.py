"""The machinery that runs a pipeline's stages. docs/architecture.md explains it, and has a glossary.

- `planning`: from stages and a layout to a plan, with no I/O.
- `ordering`: the arithmetic of orders, and of who gets what.
- `operators`: one for each kind of node in a plan. They move items and keep positions.
- `running`: executors, read-ahead, errors and counts.
- The modules beside this one: passes, epochs and states.
"""
