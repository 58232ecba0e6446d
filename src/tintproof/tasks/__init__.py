"""What a model's answer is, and how it is scored. Nothing else reads an answer out of a model's outputs.

Importing a task does not import torch, so that a stored report can be scored without it.
"""

from tintproof.tasks.base import NO_ANSWER, Answers, Task
from tintproof.tasks.classification import Classification
from tintproof.tasks.detection import Detection
from tintproof.tasks.embedding import Embedding
from tintproof.tasks.multi_label import MultiLabel
from tintproof.tasks.segmentation import Segmentation

CLASSIFICATION, MULTI_LABEL, EMBEDDING, DETECTION = Classification(), MultiLabel(), Embedding(), Detection()
SEGMENTATION = Segmentation()
TASKS: dict[str, Task] = {task.name: task for task in (CLASSIFICATION, MULTI_LABEL, EMBEDDING, DETECTION, SEGMENTATION)}

__all__ = [
    "CLASSIFICATION",
    "DETECTION",
    "EMBEDDING",
    "MULTI_LABEL",
    "NO_ANSWER",
    "SEGMENTATION",
    "TASKS",
    "Answers",
    "MultiLabel",
    "Task",
]
