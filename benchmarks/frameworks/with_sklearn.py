"""scikit-learn's multi-layer perceptrons, in float32, with no penalty and no check for finite input."""

import numpy as np
import sklearn
from arrays import initial_weight
from sklearn.neural_network import MLPClassifier, MLPRegressor
from workloads import Workload

from frameworks import Unsupported

sklearn.set_config(assume_finite=True)

ACTIVATIONS = {"ReLU": "relu", "Sigmoid": "logistic", "Tanh": "tanh"}


class Trainer:
    def __init__(self, workload: Workload, x: np.ndarray, y: np.ndarray) -> None:
        layers = workload.logit_layers
        if len(workload.shape) > 1 or layers[-1][0] != "Dense":
            raise Unsupported("it has dense layers only, and no choice of output activation")
        self.x, self.y = x, y
        classifies = workload.loss == "CrossEntropy"
        self.model = (MLPClassifier if classifies else MLPRegressor)(
            hidden_layer_sizes=[units for *_, units in layers[:-1:2]],
            activation=ACTIVATIONS[layers[1][0]],
            solver=workload.optimizer.lower(),
            # Its squared error is half the sum over outputs, where the others take the mean.
            learning_rate_init=workload.lr
            * (2 / workload.outputs if workload.optimizer == "SGD" and not classifies else 1),
            momentum=workload.momentum,
            nesterovs_momentum=False,
            alpha=0,
            batch_size=workload.batch,
            shuffle=workload.batch < len(y),
            random_state=np.random.RandomState(0),
        )
        if y.shape[1:] == (1,):
            self.y = y.ravel()
        # The weights exist only after a first step.
        classes = {"classes": np.arange(workload.outputs)} if classifies else {}
        self.model.partial_fit(x[: workload.batch], self.y[: workload.batch], **classes)
        for weight, bias in zip(self.model.coefs_, self.model.intercepts_, strict=True):
            weight[:], bias[:] = initial_weight(*weight.shape), 0
        self.predict = self.model.predict_proba if classifies else self.model.predict

    def epoch(self) -> None:
        self.model.partial_fit(self.x, self.y)
