"""How a member reaches its federation's gateway."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from requests import Session


@dataclass(frozen=True)
class Access:
    certificate: Path
    """The gateway's own, and the only one that is trusted."""
    token: str = field(repr=False)

    def configure(self, session: "Session") -> None:
        session.trust_env = False  # Or REQUESTS_CA_BUNDLE would replace the certificate.
        session.verify = str(self.certificate)
        session.headers["Authorization"] = f"Bearer {self.token}"
