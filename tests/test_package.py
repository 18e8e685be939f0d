import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_wheel_lists_every_package():
    """An editable install would hide one that is missing."""
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    tops = [top for top in ROOT.iterdir() if (top / "__init__.py").exists()]
    found = [path.parent.relative_to(ROOT).parts for top in tops for path in top.rglob("__init__.py")]
    assert sorted(listed) == sorted(".".join(("fedledger", *parts)) for parts in [(), *found])
