"""From a graph to a program: what fuses, and where each value lies."""
