"""Whether a kernel can be launched with a given block, cluster and shared size."""

from __future__ import annotations

from math import prod

from wholeprog.encoding.targets import MAX_BLOCK_THREADS, MAX_STACK_BYTES, WARP_SIZE, Target, warps_that_fit
from wholeprog.errors import PlanError
from wholeprog.regions.kernel import KernelImage


def check_launch(
    kernel: KernelImage, target: Target, block: tuple[int, int, int], dynamic_shared: int
) -> None:
    if kernel.required_block not in (None, block):
        raise PlanError(f"the block is {block}, and {kernel.name} requires {kernel.required_block}")
    limits = (
        (MAX_BLOCK_THREADS, f"the limit on {target}"),
        (kernel.max_threads or MAX_BLOCK_THREADS, f"the launch bound of {kernel.name}"),
        (WARP_SIZE * warps_that_fit(kernel.registers), f"with {kernel.registers} registers each, the limit"),
    )
    for limit, reason in limits:
        if prod(block) > limit:
            raise PlanError(f"the block {block} has {prod(block)} threads, and {reason} is {limit}")
    if (shared := kernel.static_shared + dynamic_shared) > target.max_shared_bytes:
        raise PlanError(
            f"{kernel.name} needs {shared} bytes of shared memory ({kernel.static_shared} static and "
            f"{dynamic_shared} dynamic), and the limit on {target} is {target.max_shared_bytes}"
        )
    if kernel.stack > MAX_STACK_BYTES:
        raise PlanError(
            f"{kernel.name} needs a stack of {kernel.stack} bytes; the limit is {MAX_STACK_BYTES}"
        )


def cluster_of(
    kernel: KernelImage, target: Target, asked: tuple[int, int, int] | None
) -> tuple[int, int, int] | None:
    """The shape of a launch's clusters, from its kernel or from the launch itself. None if it has none."""
    if asked and kernel.cluster not in (None, asked):
        raise PlanError(f"the cluster is {asked}, and {kernel.name} requires {kernel.cluster}")
    cluster = asked or kernel.cluster
    if cluster is None or (prod(cluster) == 1 and not (asked and target.max_cluster_blocks)):
        return None
    if prod(cluster) > target.max_cluster_blocks:
        limit = f"allows {target.max_cluster_blocks}" if target.max_cluster_blocks else "has no clusters"
        raise PlanError(f"the cluster {cluster} has {prod(cluster)} blocks, and {target} {limit}")
    return cluster
