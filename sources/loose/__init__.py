"""Loose files as samples: the rules that `pack` and `sl.files` share."""
