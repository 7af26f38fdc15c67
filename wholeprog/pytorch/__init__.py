"""PyTorch models as schedules. docs/pytorch.md is the manual.

Importing this package needs torch. Running what it makes does not.
"""

from wholeprog.pytorch.custom import implements
from wholeprog.pytorch.exporting import ExportedModel, export

__all__ = ["ExportedModel", "export", "implements"]
