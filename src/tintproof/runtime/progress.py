"""How long jobs tell their caller what is happening. The library itself prints nothing."""


class Progress:
    """Ignores everything. Subclass it to show a job's course, as the command line does."""

    def note(self, text: str) -> None:
        """A fact worth seeing before the job ends."""

    def setting(self, text: str) -> None:
        """A note on how the job is set up, such as the preprocessing in use."""
        self.note(text)

    def start(self, stage: str, total: int, done: int = 0) -> None:
        """A stage of `total` steps begins, and the one before it is over."""

    def advance(self, steps: int = 1) -> None:
        """The current stage has moved on."""


class Titled(Progress):
    """Shows the bar of a job within a job under another title, and keeps its notes to itself."""

    def __init__(self, progress: Progress, title: str) -> None:
        self._progress, self._title = progress, title

    def start(self, stage: str, total: int, done: int = 0) -> None:
        self._progress.start(self._title, total, done)

    def advance(self, steps: int = 1) -> None:
        self._progress.advance(steps)


SILENT = Progress()
