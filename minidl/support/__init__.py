"""Checks on arguments and arrays, threads, atomic files and optional imports. It knows nothing of networks."""

from minidl.support.arguments import Pair, Shape, flag, instance, pair, real, whole
from minidl.support.budget import size_guard
from minidl.support.configurable import Books, Configurable, constructor_signature, is_ours, overrides
from minidl.support.extras import require
from minidl.support.notices import notify, warn
from minidl.support.snapshots import Snapshot, leaving_no_trace

__all__ = [
    "Books", "Configurable", "Pair", "Shape", "Snapshot", "constructor_signature", "flag", "instance", "is_ours",
    "leaving_no_trace", "notify", "overrides", "pair", "real", "require", "size_guard", "warn", "whole",
]  # fmt: skip
