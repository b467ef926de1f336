"""Dealing chunks of work into lanes, in such a way that no result depends on the number of threads."""

from collections.abc import Sequence

MOST_LANES = 8


def dealt[Chunk](chunks: Sequence[Chunk]) -> list[list[Chunk]]:
    """The chunks of each lane. A lane sums its own chunks' results, and the lanes' sums are added in order."""
    return [list(chunks[lane::MOST_LANES]) for lane in range(min(len(chunks), MOST_LANES))]
