"""What the software device cannot run is named when an image is loaded."""

import numpy as np
import pytest

import wholeprog as wp
from tests.support.toolkit import MAIN_TARGETS

SOURCE = """
__global__ void sample(float *out, unsigned long long image, int n) {
    if (threadIdx.x < n) out[threadIdx.x] = tex1Dfetch<float>(image, threadIdx.x);
}
__global__ void draw(float *out, unsigned long long image, int n) { surf1Dwrite(*out, image, 4 * n); }
__global__ void either(float *out, unsigned long long image, int n) {
    float sum = 5;
    for (int i = 0; i < n; i++) sum += tex1Dfetch<float>(image, i);
    out[threadIdx.x] = sum;
}"""


def image_of(name, target, n):
    launch = wp.compile(SOURCE)[name].launch(wp.Buffer("out", np.float32, 4), 0, n, grid=1, block=4)
    return wp.Plan(launch).realize(target)


@pytest.mark.parametrize("target", MAIN_TARGETS)
@pytest.mark.parametrize(("name", "feature"), [("sample", r"textures \(TLD"), ("draw", r"surfaces \(SUST")])
def test_a_kernel_that_needs_the_feature_is_refused(target, name, feature):
    with wp.open_device("software", target) as device, pytest.raises(wp.DeviceError, match=feature):
        device.load(image_of(name, target, 4))


@pytest.mark.parametrize("target", MAIN_TARGETS)
def test_a_kernel_that_can_go_round_it_runs_with_a_warning(target):
    with pytest.warns(wp.PlanWarning, match="kernel 'either' uses textures"):
        assert wp.run(image_of("either", target, 0))["out"].tolist() == [5] * 4
