"""What a model remembers of its training data, to catch later mistakes. It is saved with the model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from minidl.support.arguments import real
from minidl.support.validation import Range

#: Every model shuffles alike, so that one built on another's layers is not validated on rows that they trained on.
SPLIT_SEED = 20_250_101


@dataclass(frozen=True)
class Seen:
    """Column names, the range of the inputs, and the validation split."""

    columns: list[str] | None = None
    target_columns: list[str] | None = None
    x_range: Range | None = None
    #: What fixes the validation split: a seed to shuffle by, or "tail".
    split: int | str | None = None

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Seen:
        """From what `dataclasses.asdict` gave."""
        match fields:
            case {
                "columns": None | list() as columns,
                "target_columns": None | list() as target_columns,
                "x_range": None | [float(), float()] as x_range,
                "split": None | int() | "tail" as split,
            } if not isinstance(split, int) or split >= 0:
                return cls(columns, target_columns, x_range and (x_range[0], x_range[1]), split)
        raise ValueError("its record of the training data is damaged")

    def split_rows(self, count: int, fraction: float) -> tuple[np.ndarray, np.ndarray]:
        """The numbers of the training rows and of the validation rows."""
        held = round(count * real("validation_split", fraction, below=1))
        if not 0 < held < count:
            raise ValueError(f"validation_split={fraction} of {count} rows leaves one side with no rows.")
        order = (
            np.random.default_rng(self.split).permutation(count) if isinstance(self.split, int) else np.arange(count)
        )
        return np.sort(order[:-held]), np.sort(order[-held:])
