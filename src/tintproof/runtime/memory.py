"""Micro-batches, which shrink by themselves when memory runs out."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from tintproof.errors import InputError

Result = TypeVar("Result")


def is_out_of_memory(error: Exception) -> bool:
    """torch raises a RuntimeError for it, whose words depend on the device."""
    words = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, MemoryError) or any(each in str(error) for each in words)


@dataclass
class MicroBatches:
    """How many images go through a model at once. It only ever falls."""

    size: int

    def map(self, work: Callable[[slice], Result], count: int) -> list[Result]:
        """Call `work` on slices that cover `count` images. It must have no effect when it fails."""
        results, start = [], 0
        while start < count:
            end = min(count, start + self.size)
            try:
                results.append(work(slice(start, end)))
                start = end
            except RuntimeError as error:
                self.halve(end - start, error)
        return results

    def halve(self, tried: int, error: RuntimeError, least: int = 1) -> None:
        """Raise `error` again, unless it is a lack of memory that fewer images could mend."""
        if not is_out_of_memory(error):
            raise error
        if tried // 2 < least:
            raise InputError("Memory ran out even with the smallest batch. Free some, or use --device cpu.") from error
        self.size = tried // 2
