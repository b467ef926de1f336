"""The binary cross-entropy on logits keeps its digits however sure the model is."""

import numpy as np
import pytest

from minidl import BinaryCrossEntropy


@pytest.mark.parametrize("target", [0, 0.25, 1])
@pytest.mark.parametrize("weight", [1, 3.3])
def test_each_loss_is_right_to_rounding(target, weight):
    z = np.concatenate([np.linspace(-40, 40, 161), [-1e30, 1e30]]).astype(np.float32)[:, None]
    losses, grad = BinaryCrossEntropy(from_logits=True, pos_weight=weight).rows(z, np.full_like(z, target))
    if_yes, if_no = np.logaddexp(0, -z.astype(float)), np.logaddexp(0, z.astype(float))
    np.testing.assert_allclose(losses[:, None], weight * target * if_yes + (1 - target) * if_no, rtol=2e-6)
    np.testing.assert_allclose(grad, (1 - target) * np.exp(-if_yes) - weight * target * np.exp(-if_no), atol=1e-6)
