"""`fedledger experiment`."""


def experiment() -> None:
    raise NotImplementedError
