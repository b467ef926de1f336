"""Optimizers, and the schedules of their learning rates."""

from minidl.optimizers.base import Optimizer
from minidl.optimizers.formulas import SGD, Adam, AdamW, RMSprop
from minidl.optimizers.schedules import CosineDecay, OneCycle, Schedule, StepDecay

__all__ = ["SGD", "Adam", "AdamW", "CosineDecay", "OneCycle", "Optimizer", "RMSprop", "Schedule", "StepDecay"]
