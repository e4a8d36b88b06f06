"""What happens to a row that cannot be read: it is refused or, with --skip_bad_rows, listed."""

from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag

_LISTED = 20  # Any more are only counted.


class BadRows:
    """The bad rows of one table."""

    def __init__(self, name: str, may_skip: bool) -> None:
        self._name = name
        self._may_skip = may_skip
        self.count = 0

    def add(self, origin: str, error: ValueError | RecursionError) -> None:
        """Raise for a bad row, or note that it is skipped. An `InputError` is about the whole table, and is raised."""
        if isinstance(error, InputError):
            raise error
        problem = "nests too deeply to be a row. Fix it" if isinstance(error, RecursionError) else str(error)
        if not self._may_skip:
            raise InputError(f"{origin}, {problem}, or pass {flag('skip_bad_rows', True)}.") from None
        self.count += 1
        if self.count <= _LISTED:
            cause, _, _ = problem.partition(". ")
            console.say(f"Skipped: {origin}, {cause}.")

    def report(self, rows: int) -> None:
        """Say how many of the table's `rows` were skipped, or raise if that is over half of them."""
        if 2 * self.count > rows:
            raise InputError(
                f"{self.count:,} of the {rows:,} rows of {self._name} are bad, which is too many to skip. See why "
                f"above, and check {flag('delimiter')}, {flag('quote_char')} and {flag('columns')}."
            )
        if self.count:
            console.say(f"Skipped (bad): {self.count:,} of the rows of {self._name}")
