"""`fedledger check`."""


def check() -> None:
    raise NotImplementedError
