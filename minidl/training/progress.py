"""What `fit` shows: a bar with the time left on a terminal or in a notebook, and a few lines anywhere."""

import math
import sys
import time

MOST_LINES = 50


class Progress:
    """The display for one `fit`. If not `verbose`, it does nothing."""

    def __init__(self, first_epoch: int, epochs: int, steps_per_epoch: int | None, verbose: bool) -> None:
        self.first, self.epochs, self.verbose = first_epoch, epochs, verbose and sys.stdout is not None
        self.started = time.perf_counter()
        self.bar = None
        if self.verbose and (sys.stdout.isatty() or type(sys.stdout).__module__.startswith("ipykernel")):
            from tqdm import tqdm

            layout = "{percentage:3.0f}%|{bar:30}| {elapsed} so far, {remaining} left"
            total = steps_per_epoch and epochs * steps_per_epoch
            layout = layout if total else "{n} steps, {elapsed} so far"
            self.bar = tqdm(total=total, file=sys.stdout, leave=False, bar_format=layout)

    def steps_done(self, count: int) -> None:
        """Move the bar on."""
        if self.bar is not None:
            self.bar.update(count)

    def batch_read(self, stream: str, number: int) -> None:
        """Count the batches of a stream of unknown length, more and more seldom, in case it has no end."""
        if self.verbose and number >= 100 and str(number).rstrip("0") in ("1", "3"):
            setting = "steps_per_epoch=" if stream == "x" else "validation_steps="
            self._show(f"{number:,} batches of {stream} so far. If it has no end, give {setting}.")

    def epoch_done(self, epoch: int, figures: dict[str, float], stopping: bool) -> None:
        """Print an epoch's figures, or only some epochs' if there are many."""
        done = epoch - self.first + 1
        left = 0 if stopping else self.epochs - done
        if not self.verbose or (left and done % math.ceil(self.epochs / MOST_LINES)):
            return
        seconds = time.perf_counter() - self.started
        parts = [f"epoch {epoch}/{self.first + self.epochs - 1}"]
        parts += [f"{name} {value:{'.4f' if 1e-3 <= abs(value) < 1e5 else '.3g'}}" for name, value in figures.items()]
        parts.append(f"{seconds:.1f} s" + (f", {seconds / done * left:.0f} s left" if left else ""))
        self._show("  ".join(parts))

    def _show(self, text: str) -> None:
        line = text.encode("ascii", "backslashreplace").decode()  # safe on any console
        if self.bar is None:
            print(line, flush=True)
        else:
            self.bar.write(line, file=sys.stdout)

    def close(self) -> None:
        """Remove the bar."""
        if self.bar is not None:
            self.bar.close()
