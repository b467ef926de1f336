"""A model as the epoch loop and the callbacks know it."""

import os
from abc import ABC, abstractmethod

from minidl.engine.model import Model
from minidl.training.history import History
from minidl.training.scoring import Metrics


class Trainee(Model, ABC):
    """A model with a history, which can be told to stop and can be kept in a file."""

    _not_parts = (*Model._not_parts, "history")
    history: History
    metrics: Metrics
    stop_training = False

    @abstractmethod
    def save(self, path: str | os.PathLike[str]) -> None: ...

    @abstractmethod
    def _check_savable(self) -> None: ...

    @abstractmethod
    def _open(self, path: str | os.PathLike[str]) -> Trainee: ...
