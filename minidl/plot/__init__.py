"""Plots of training and of its results. Needs the `plot` extra.

Each function returns a matplotlib `Figure`: call its `savefig`, call `plt.show()`, or let a notebook show it.
None needs a screen. Outside a notebook only the last 16 stay open in pyplot, so a loop need not close them.

Each also takes `ax=`, to draw in a figure of yours. A plot of many tiles divides one `Axes` among them, or fills
a list or array of `Axes` in order.
"""

from minidl.support.extras import require

require("matplotlib", "matplotlib")

from minidl.plot.boundary import decision_boundary  # noqa: E402
from minidl.plot.heads import attention  # noqa: E402
from minidl.plot.learning import curves  # noqa: E402
from minidl.plot.mistakes import confusion_matrix, worst_mistakes  # noqa: E402
from minidl.plot.weights import first_layer_weights  # noqa: E402

__all__ = ["attention", "confusion_matrix", "curves", "decision_boundary", "first_layer_weights", "worst_mistakes"]
