"""The fluent methods, by topic. Each appends a stage, and its docstring is that stage's contract."""
