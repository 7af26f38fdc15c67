"""From recorded tensors to a schedule: epilogues, fusion, source, order and memory, in that order."""

__all__: list[str] = []
