"""What a reader must know before the study's tables."""

from collections.abc import Sequence

from tintproof.paper.published import headline
from tintproof.paper.study import Job, study
from tintproof.report.verdict import Verdict


def preface(dataset: str, budget: str, finished: Sequence[Job], training_images: int) -> Verdict:
    described, (drop, gain) = study().datasets[dataset], headline()
    share = f" of the paper's {described.images[0]:,}" if training_images < described.images[0] else ""
    details = [
        f"Measured here: {', '.join(job.name for job in finished)}, each trained on {training_images:,}{share} images.",
        f"Over its nine models, the paper's own tables give a mean drop of {drop:.1f}% under CCP, and a mean gain "
        f"of {gain:.1f}% from training with it. Both are relative.",
        "The paper gives no code or strength for its one-pixel and adversarial attacks. They stand beside our "
        "random pixel and our noise, which they resemble, and the real searches are listed too.",
        *described.remarks,
        *study().budgets[budget].remarks,
    ]
    closing = "Figures are in percent. Tables and pictures are numbered as in the paper."
    return Verdict("unclear", f"The CCP study on {described.title}, at the {budget} budget", details, closing)
