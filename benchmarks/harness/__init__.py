"""Runs contenders in processes of their own, checks their output and reports."""
