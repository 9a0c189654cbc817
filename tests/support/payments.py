"""A side-effect tool that records what it has paid."""

from dalsegno import Failure, tool


def paying(*errors, **options):
    """A `Failure` comes before the effect, and any other error after it."""
    paid, errors = [], list(errors)

    def pay(amount: int) -> str:
        if errors and isinstance(errors[0], Failure):
            raise errors.pop(0)
        paid.append(amount)
        if errors:
            raise errors.pop(0)
        return f"paid {amount}"

    return tool(pay, **options), paid
