"""Passes from one primitive graph to another."""
