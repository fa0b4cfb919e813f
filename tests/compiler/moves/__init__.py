"""A move takes a grower, a value and a fresh name, and gives nodes that compute the name from the value.

It need not be valid: the grower drops what does not run. Values on the way have the name as a prefix.
"""


class Unfit(Exception):
    """The move does not suit the value."""


def need(condition):
    if not condition:
        raise Unfit
