"""Types, limits and plumbing that every layer may use."""
