import pytest

from foundry_ext.config.times import StepSize


@pytest.mark.parametrize(
    ("time", "max_duration", "steps"),
    [
        ("9sp", None, 3),
        ("101tok", None, 2),
        ("0.7dur", "10ba", 7),
        ("0.5dur", "3ep", 4),
        ("0.5dur", "60sec", None),
        ("0.5dur", None, None),
    ],
)
def test_a_time_in_steps(time, max_duration, steps):
    assert StepSize(rows=4, tokens=100, max_duration=max_duration, epochs=0.4).steps_until(time) == steps
