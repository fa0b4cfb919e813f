"""From fusion groups to scheduled loop nests."""
