"""A small deep-learning framework on NumPy."""

__version__ = "0.1.0"
