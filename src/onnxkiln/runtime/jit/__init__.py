"""Compile C on this machine, keep the result, and call it from Python."""
