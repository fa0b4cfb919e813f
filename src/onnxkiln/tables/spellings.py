"""How text spells numbers and missing values. The patterns suit both Python and Arrow."""

from pyarrow import csv

MISSING = frozenset([*csv.ConvertOptions().null_values, "None", "<NA>"])
"""What pandas reads as missing."""

NUMBER = r"^\s*[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?\s*$"
"""With either decimal mark."""

GROUPED = r"^[-+]?[1-9]\d{0,2}\.000$"
"""A whole number either way: 25.000 is 25, or 25 thousand."""
