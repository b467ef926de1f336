"""The epoch loop, in `fit`, and what it reports and calls."""
