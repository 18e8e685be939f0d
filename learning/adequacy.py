"""Whether a validation set can tell honest work from luck."""

from ..common.errors import BadInput
from .records import Records
from .weights import MAX_OUTPUT

MIN_RECORDS = 50
MIN_UNUSUAL = 10  # Records whose label is not the commonest. Nearly all evidence comes from these.


def check(validation: Records) -> None:
    count = len(validation)
    if count < MIN_RECORDS:
        raise BadInput(
            f"the validation set is too small to score with: it has {count} records, and pay would follow luck. "
            f"Give it at least {MIN_RECORDS}."
        )
    if (largest := float(validation.y.abs().max())) > MAX_OUTPUT:
        raise BadInput(
            f"a label is as large as {largest:g}, and scoring takes up to {MAX_OUTPUT:g}. Use a larger unit."
        )
    unusual = count - int(validation.y.unique(dim=0 if validation.y.dim() > 1 else None, return_counts=True)[1].max())
    if unusual < MIN_UNUSUAL:
        more = f", which at this rate takes about {-(-MIN_UNUSUAL * count // unusual):,} records" if unusual else ""
        raise BadInput(
            f"the validation set's rarer labels are too few to score with: {unusual} of its {count:,} records differ "
            f"from the commonest label, and pay would follow luck. Give it at least {MIN_UNUSUAL} of them{more}."
        )
