"""The built-in tasks. Each is a public data set and the models that fit it."""

from ...plan import Plan
from .digits import Digits
from .fashion_mnist import FashionMnist
from .task import Records, Task

__all__ = ["Records", "Task", "load_task"]


def load_task(plan: Plan, seed: int) -> Task:
    choice = plan.task
    return Digits(choice.model, seed) if choice.name == "digits" else FashionMnist(choice.model)
