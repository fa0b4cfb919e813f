"""The ways to run a graph: each is a function from a list of checked feeds to a list of outputs."""
