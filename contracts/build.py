"""Compile Federation.sol into ledger/Federation.json. With `--check`, exit 1 if that file is stale instead."""

import json
import sys
import tomllib

from solcx import compile_standard
from tools import FOLDER, solc

SHIPPED = FOLDER.parent / "ledger" / "Federation.json"


def compiled() -> str:
    """The same text wherever the checkout is. It holds no hash of the source, so a comment does not change it."""
    profile = tomllib.loads((FOLDER / "foundry.toml").read_text())["profile"]["default"]
    request = {
        "language": "Solidity",
        "sources": {"Federation.sol": {"content": (FOLDER / "Federation.sol").read_text()}},
        "settings": {
            "evmVersion": profile["evm_version"],
            "optimizer": {"enabled": profile["optimizer"], "runs": profile["optimizer_runs"]},
            "viaIR": profile["via_ir"],
            "metadata": {"bytecodeHash": "none"},
            "outputSelection": {"*": {"Federation": ["abi", "evm.bytecode.object"]}},
        },
    }
    contract = compile_standard(request, solc_binary=solc())["contracts"]["Federation.sol"]["Federation"]
    return (
        json.dumps({"abi": contract["abi"], "bytecode": "0x" + contract["evm"]["bytecode"]["object"]}, indent=1) + "\n"
    )


if __name__ == "__main__":
    if sys.argv[1:] != ["--check"]:
        SHIPPED.write_text(compiled())
    elif SHIPPED.read_text() != compiled():
        sys.exit(f"{SHIPPED} is stale. Run `make contract`.")
