"""How a table's rows become a model's inputs. It comes from the owner's validation file alone, and is published."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from ...common.files import Data, Document
from ...plan.section import show

CROWD = 5  # A category that fewer people have is not published.
NORM = 2.0  # Of a typical row, whatever the number of columns, so that one learning rate suits all tables.
MAX_CATEGORIES = 50
MAX_CLASSES = 100
MAX_FEATURES = 2000

Share = Annotated[float, Field(ge=0, le=1)]


class Number(Data):
    name: str
    centre: float
    scale: float = Field(gt=0)
    gaps: bool = False
    """Whether being missing is a feature too."""

    @property
    def width(self) -> int:
        return 1 + self.gaps

    def __str__(self) -> str:
        return f"a number around {self.centre:g}, give or take {self.scale:g}{', missing at times' * self.gaps}"


class Category(Data):
    name: str
    shares: dict[str, Share] = Field(min_length=1, max_length=MAX_CLASSES)
    """Each value, and roughly how common it is. The empty one stands for a missing value."""

    @property
    def width(self) -> int:
        return len(self.shares)

    def __str__(self) -> str:
        return ", ".join(
            f"{show(value) if value else 'missing'} ({100 * share:g}%)" for value, share in self.shares.items()
        )


class Schema(Document):
    what = "the table's schema"
    label: Number | Category
    columns: list[Number | Category] = Field(min_length=1)
    person: str | None = None
    left_out: dict[str, str] = Field(default_factory=dict)
    """Columns of the validation file that the model does not use, and why."""
    telling: list[str] = Field(default_factory=list)
    """Columns that predict the label without a fault."""

    @model_validator(mode="after")
    def _bounded(self) -> Self:
        if self.width > MAX_FEATURES:
            raise ValueError(f"it has more than {MAX_FEATURES} features")
        return self

    @property
    def width(self) -> int:
        """The number of the model's inputs."""
        return sum(column.width for column in self.columns)

    @property
    def classes(self) -> list[str]:
        """In the order of the model's outputs. Of two, the second is the positive one. Regression has none."""
        return list(self.label.shares) if isinstance(self.label, Category) else []

    def reveals(self) -> list[str]:
        """All that publishing it says of the validation file."""
        positive = f"; the positive class is {show(self.classes[1])}" if len(self.classes) == 2 else ""
        return [
            "The published schema says this of the validation file:",
            f"  the label {show(self.label.name)}: {self.label}{positive}",
            *([f"  {show(self.person)} names the person; none of its values is published"] if self.person else []),
            *(f"  {show(column.name)}: {column}" for column in self.columns),
            *(f"  {show(name)} is left out: {reason}" for name, reason in self.left_out.items()),
            *(
                f"  {show(name)} alone predicts the label without a fault. If it is known only afterwards, ignore it."
                for name in self.telling
            ),
        ]
