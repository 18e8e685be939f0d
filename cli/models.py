"""What to do with a trained model."""

from .member import predict

COMMANDS = [predict]
