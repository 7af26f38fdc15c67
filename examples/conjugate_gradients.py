"""Solves A x = b by conjugate gradients, to a tolerance, in one submission.

The device decides when to stop, so the host reads nothing back between iterations.
Run it as `python examples/conjugate_gradients.py [sm_86 | sm_121]`.
"""

import sys

import numpy as np

import wholeprog as wp
from wholeprog import kernels

MOST_ITERATIONS = 100_000
THREADS = 128

SOURCE = """
// Steps along the direction p, as far as makes the error least.
__global__ void advance(int n, double* x, double* r, const double* p, const double* ap,
                        const double* rr, const double* pap) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    double alpha = *rr / *pap;
    x[i] += alpha * p[i];
    r[i] -= alpha * ap[i];
}

// The next direction is the residual, made conjugate to the last direction.
__global__ void turn(int n, double* p, const double* r, const double* rr, const double* next_rr) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) p[i] = r[i] + *next_rr / *rr * p[i];
}

// Written so that a NaN ends the loop too.
__global__ void judge(bool* done, int* iterations, const double* rr, const double* bb, double tolerance) {
    *done = !(*rr > tolerance * tolerance * *bb);
    *iterations += 1;
}
"""


def plan(n: int) -> wp.Plan:
    """For a symmetric, positive definite matrix `a`. It ends once |b - a x| <= tolerance * |b|."""
    module = wp.compile(SOURCE)
    a, b = wp.Buffer("a", np.float64, (n, n), init=None), wp.Buffer("b", np.float64, n, init=None)
    x, iterations = wp.Buffer("x", np.float64, n), wp.Buffer("iterations", np.int32, 1)
    tolerance = wp.Scalar("tolerance", np.float64)
    r, p, ap = (wp.temporary(np.float64, n, name) for name in ("r", "p", "ap"))
    bb, rr, next_rr, pap = (wp.temporary(np.float64, (), name) for name in ("bb", "rr", "next rr", "pap"))
    done = wp.temporary(np.bool_, 1, "done")

    each_element = {"grid": -(-n // THREADS), "block": THREADS}
    judge = module["judge"].launch(done, iterations, rr, bb, tolerance, grid=1, block=1)
    start = wp.fill(x, 0) + wp.fill(iterations, -1) + wp.copy(b, r) + wp.copy(b, p)
    start += kernels.dot(b, b, bb) + wp.copy(bb, rr) + judge
    iteration = wp.sequence(
        [
            kernels.matvec(a, p, ap),
            kernels.dot(p, ap, pap),
            module["advance"].launch(n, x, r, p, ap, rr, pap, **each_element),
            kernels.dot(r, r, next_rr),
            module["turn"].launch(n, p, r, rr, next_rr, **each_element),
            wp.copy(next_rr, rr),
            judge,
        ]
    )
    return wp.Plan(start + wp.repeat(MOST_ITERATIONS, lambda _: iteration, until=done))


def main(target: str = "sm_86", n: int = 200) -> None:
    image = plan(n).realize(target, dispatch="graph")
    random = np.random.default_rng(0)
    with wp.open_device("software") as device:
        program = device.load(image)
        for tolerance in (1e-4, 1e-12):  # the same image, with another system each time
            root, b = random.standard_normal((n, n)), random.standard_normal(n)
            a = root @ root.T / n + np.eye(n)
            program.update({"a": a, "b": b, "tolerance": tolerance})
            program.run()
            residual = np.linalg.norm(b - a @ program["x"].get()) / np.linalg.norm(b)
            print(f"{program['iterations'].get()[0]} iterations leave a residual of {residual:.1e}")


if __name__ == "__main__":
    main(*sys.argv[1:2])
