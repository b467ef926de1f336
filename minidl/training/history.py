"""The figures of each epoch."""

import math

from minidl.support.display import html_table


class History(dict[str, list[float]]):
    """A dict from a figure's name to one value an epoch. An epoch that did not measure it has NaN.

    Examples:
        >>> from minidl import History
        >>> history = History()
        >>> history.add({"loss": 0.9})
        >>> history.add({"loss": 0.5, "val_loss": 0.7})
        >>> history.epochs, history["val_loss"]
        (2, [nan, 0.7])
    """

    @property
    def epochs(self) -> int:
        """How many epochs it holds."""
        return max(map(len, self.values()), default=0)

    def add(self, figures: dict[str, float]) -> None:
        """Append one epoch."""
        earlier = self.epochs
        for name in dict.fromkeys([*self, *figures]):
            if name not in self:
                self[name] = [math.nan] * earlier
            self[name].append(figures.get(name, math.nan))

    def _repr_html_(self) -> str:
        rows = [
            [str(epoch), *(f"{v:.4g}" for v in row)] for epoch, row in enumerate(zip(*self.values(), strict=True), 1)
        ]
        if len(rows) > 30:
            rows[10:-10] = [["..."] * len(rows[0])]
        return html_table([["epoch", *self], *rows])
