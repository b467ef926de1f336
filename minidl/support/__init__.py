"""Checks on arguments and arrays, threads, atomic files and optional imports. It knows nothing of networks."""

from minidl.support.arguments import Pair, Shape, flag, instance, pair, real, whole
from minidl.support.budget import size_guard
from minidl.support.configurable import Configurable, constructor_signature, is_ours, overrides
from minidl.support.copies import substituted
from minidl.support.extras import require
from minidl.support.notices import notify, warn

__all__ = [
    "Configurable", "Pair", "Shape", "constructor_signature", "flag", "instance", "is_ours", "notify", "overrides",
    "pair", "real", "require", "size_guard", "substituted", "warn", "whole",
]  # fmt: skip
