"""Compile Federation.sol into ledger/Federation.json."""

import json

from solcx import compile_standard
from tools import FOLDER, solc

SHIPPED = FOLDER.parent / "ledger" / "Federation.json"


def compiled() -> str:
    """The same text wherever the checkout is. It holds no hash of the source, so a comment does not change it."""
    request = {
        "language": "Solidity",
        "sources": {"Federation.sol": {"content": (FOLDER / "Federation.sol").read_text()}},
        "settings": {
            "evmVersion": "shanghai",
            "optimizer": {"enabled": True, "runs": 2000},
            "viaIR": True,  # Without it, the submission that closes a round takes over 40,000 gas.
            "metadata": {"bytecodeHash": "none"},
            "outputSelection": {"*": {"Federation": ["abi", "evm.bytecode.object"]}},
        },
    }
    contract = compile_standard(request, solc_binary=solc())["contracts"]["Federation.sol"]["Federation"]
    return (
        json.dumps({"abi": contract["abi"], "bytecode": "0x" + contract["evm"]["bytecode"]["object"]}, indent=1) + "\n"
    )


if __name__ == "__main__":
    SHIPPED.write_text(compiled())
