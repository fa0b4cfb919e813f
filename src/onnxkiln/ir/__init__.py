"""The primitives that every operator is made of, and the graph of them that tracing builds.

A primitive is a frozen dataclass with a type rule and a NumPy kernel. It trusts its operands:
the tensor API checks them first.
"""
