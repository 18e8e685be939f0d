"""`fedledger new`."""


def new() -> None:
    raise NotImplementedError
