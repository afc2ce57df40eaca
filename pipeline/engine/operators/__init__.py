"""The operators that run a plan's nodes. `binding` says which runs which."""
