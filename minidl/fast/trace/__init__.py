"""The `symbols` that stand in for arrays, and the rules by which each function on them becomes calls."""
