"""The whole story, with no download: a model is trained, breaks under a lamp, is hardened, and is audited again."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import tintproof
from tintproof.cli.console import TerminalProgress, heading, say, show
from tintproof.cli.options import with_options
from tintproof.runtime.files import atomic_file, require_replaceable

_NOTE = (
    "This model was just trained to tell which of four photos a view is from. The audited views are new to it, though "
    "the photos are not."
)


@with_options("overwrite", "device")
def demo(
    out: Annotated[Path, Option(metavar="FOLDER", help="Where the images, models and pages go.")] = Path("runs/demo"),
    **options: Any,
) -> None:
    """Train a small model on bundled photos, watch it break under a lamp, and fix it."""
    from tintproof import demo as subject
    from tintproof.report.commands import shell_line
    from tintproof.report.html import comparison_page
    from tintproof.report.store import PAGE, is_comparison_page

    views, model, hardened, before, after = (
        out / name for name in ("views.zip", "model", "hardened", "before", "after")
    )
    require_replaceable(page := out / "demo.html", is_comparison_page, options["overwrite"])
    subject.write_views(views, options["overwrite"])
    with _QuietProgress() as progress:
        options["progress"] = progress
        auditing = {"suite": "camera", "conditions": subject.CONDITIONS, "split": "test", "engine": "plain", **options}

        heading("1. Training a small model on views of four photos")
        tintproof.train(subject.ARCHITECTURE, views, model, defense="none", **subject.TRAINING, **options)

        heading("2. Auditing it under indoor lamps and exposures")
        show(tintproof.audit(model, views, before, **auditing).verdict.headline)

        heading("3. Hardening it against what the audit found")
        result = tintproof.harden(model, views, out=hardened, from_run=before, **subject.HARDENING, **options)
        say(f"The result is {result.choice}, in front of the untouched model.")

        heading("4. Auditing it again, on the same views")
        show(tintproof.audit(hardened, views, after, **auditing).verdict.headline)

    with atomic_file(page) as draft:
        draft.write_text(comparison_page(tintproof.compare(before, after), _NOTE), "utf-8")
    heading(f"Before and after, with pictures: {page}")
    say(f"The full reports: {before / PAGE} and {after / PAGE}")
    say("Try every attack on it, and then put in your own model and photos:")
    say(f"  {shell_line('audit', model, views, '--split', 'test', '--out', out / 'again')}")


class _QuietProgress(TerminalProgress):
    def note(self, text: str) -> None:
        """How each job is set up would bury the story."""
