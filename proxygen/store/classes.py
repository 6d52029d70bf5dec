"""The classes of a dataset or a classifier, and how two such sets line up."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from proxygen.errors import Refused

MAX_CLASSES = 100_000


@dataclass(frozen=True)
class Classes:
    count: int
    names: tuple[str, ...] | None = None  # bare arrays and most outside models have none

    @classmethod
    def named(cls, names: Iterable[str]) -> Self:
        listed = tuple(names)
        return cls(len(listed), listed)

    @classmethod
    def numbered(
        cls, lowest: int, highest: int, names: Sequence[str] | None, *, owner: str
    ) -> Self:
        """The classes of data whose labels run from `lowest` to `highest`."""
        limit = len(names) if names else MAX_CLASSES
        if lowest < 0 or highest >= limit:
            raise Refused(
                f"{owner} has labels from {lowest} to {highest}. They must lie in 0 to {limit - 1}."
            )
        return cls.named(names) if names else cls(highest + 1)

    @classmethod
    def from_json(cls, value: int | list[str] | None) -> Self | None:
        if value is None:
            return None
        return cls(value) if isinstance(value, int) else cls.named(value)

    def to_json(self) -> int | list[str]:
        return list(self.names) if self.names else self.count

    @property
    def titles(self) -> list[str]:
        """What to call each class in a table."""
        return list(self.names or map(str, range(self.count)))

    def positions_in(self, other: "Classes", *, mine: str, theirs: str) -> list[int]:
        """Where each class stands in `other`: by name if both have names, else by position.

        `mine` and `theirs` say whose classes they are, for the refusal.
        """
        if self.names and other.names and self.names != other.names:
            position = {name: index for index, name in enumerate(other.names)}
            if sorted(self.names) == sorted(other.names) and len(position) == other.count:
                return [position[name] for name in self.names]
            difference = (
                f"only the first has {_some(set(self.names) - set(other.names))}; "
                f"only the second has {_some(set(other.names) - set(self.names))}"
            )
        elif self.count == other.count:
            return list(range(self.count))
        else:
            difference = f"{self.count:,} against {other.count:,}"
        raise Refused(
            f"{mine} and {theirs} have different classes: {difference}. "
            "Use data and models with the same classes."
        )


def _some(names: set[str]) -> str:
    shown = ", ".join(map(repr, sorted(names)[:5])) or "none"
    return shown + (f" and {len(names) - 5} more" if len(names) > 5 else "")
