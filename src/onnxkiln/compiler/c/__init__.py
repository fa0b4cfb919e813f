"""Render programs as C. The hand-written support that the C relies on is in `runtime/`."""
