"""How many threads to replay a tape on. The results are the same on any number, so this only sets the speed."""

import math
import time
from collections.abc import Callable

from minidl.support.threads import thread_count

SHARED_RUN = 1_000_000  # the fewest cycles that are worth waking threads for
SMALL_STEP, LONG_RUN = 2_000_000, 16  # cycles, and steps


class Sharing:
    """Chooses for one tape, of whose step this many cycles can be shared.

    A small step gains from threads on cores that share a cache, and loses badly on cores that are far apart.
    The system moves threads as it likes, so such a tape is timed both ways, and now and then timed again.
    """

    def __init__(self, cycles: int) -> None:
        self.cycles = cycles
        # With more threads each has less to do and more to wait for, so the best number is a square root.
        self.most_threads = math.isqrt(cycles // 5_000)
        #: Seconds a step, for short runs and for long ones, in which waking a thread counts for little.
        self.paces = [{"shared": 0.0, "alone": 0.0} for _ in range(2)]

    def is_worthwhile(self, steps: int) -> bool:
        """Whether a run of this length might gain from threads."""
        return self.most_threads > 1 and self.cycles * steps >= SHARED_RUN

    def run(self, replay_on: Callable[[int], None], steps: int) -> None:
        """Call `replay_on(threads)`."""
        pace = self.paces[steps >= LONG_RUN]
        way = "alone" if self.cycles < SMALL_STEP and pace["alone"] < pace["shared"] else "shared"
        began = time.perf_counter()
        replay_on(1 if way == "alone" else min(thread_count(), self.most_threads))
        now = (time.perf_counter() - began) / steps
        # The other way looks a little better each time, until it gets another try. Far slower, it was only unlucky.
        for name, each in pace.items():
            pace[name] = now if name == way else min(0.97 * each, 2 * now)
