"""Holds the latency tables against the least distances in ptxas's output: `python -m tests.typed.witness`."""

from collections import Counter, defaultdict

from tests.support.programs import corpus_programs
from tests.support.toolkit import MAIN_TARGETS
from wholeprog.encoding.targets import find_target
from wholeprog.regions.timing.latencies import RAW, latencies_of
from wholeprog.regions.timing.timeline import IssueTimeline


def observed_distances(programs):
    """For each cell of the read-after-write tables, how often each distance occurs."""
    observed = defaultdict(Counter)
    for program in programs:
        timeline = IssueTimeline(program.instructions, program.flow, program.target)
        for previous, successors in enumerate(program.flow.successors):
            for index in successors:
                for distance in timeline.distances(previous, index, exact=True):
                    if distance.dependence == RAW:
                        observed[distance.cell][distance.cycles] += 1
    return observed


def main():
    print(f"{'target':8}{'file':6}{'writer':11}{'reader':11}table  ptxas   times  scheduler")
    for target in MAIN_TARGETS:
        latencies = latencies_of(find_target(target))
        for cell, distances in sorted(observed_distances(corpus_programs(target, "full")).items()):
            _, file, writer, reader = cell
            least = min(distances)
            required, planned = latencies.required(*cell), latencies.planned(*cell)
            print(
                f"{target:8}{file:6}{writer:11}{reader:11}{required:5}{least:7}{distances[least]:8}{planned:11}"
            )


if __name__ == "__main__":
    main()
