"""The errors whose message is written for the user."""


class FedledgerError(Exception):
    """A run or a check failed. The message names the cause."""

    exit_code = 1


class BadInput(FedledgerError):
    """What the user gave cannot be used. The message says how to fix it."""

    exit_code = 2
