"""From StableHLO to the graph."""
