"""Write a table with a row for each sample: its size, duration, tokens, or whatever a function finds."""
