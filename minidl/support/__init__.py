"""Checks on arguments and arrays, threads, atomic files and optional imports. It knows nothing of networks."""
