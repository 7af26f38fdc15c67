"""On a real GPU. Where there is none, these skip with the reason."""

import pytest

import wholeprog as wp
from wholeprog.runtime.selftest.ladder import increments

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def needs_a_gpu():
    try:
        wp.open_device("nvidia").close()
    except wp.DeviceError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize("command", ["selftest", "demo"])
def test_the_command_passes(cli, command):
    status, _, errors = cli(command, "--device", "nvidia")
    assert status == 0, errors


def test_the_channel_is_replaced_after_a_time_out():
    with wp.open_device("nvidia") as device:
        program = device.load(wp.Plan(increments(100_000)).realize(device.target))
        with pytest.raises(wp.DeviceFault, match="did not end"):
            program.run(timeout=0)
        program["counter"][:] = 0
        program.run()
        assert program["counter"].get()[0] == 100_000
