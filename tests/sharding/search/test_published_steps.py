import pytest

from benchmarks.published_steps import ROWS

_IN_EVERY_RUN = (ROWS[0], ROWS[5])


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "row",
    [pytest.param(row, id=row.name, marks=() if row in _IN_EVERY_RUN else pytest.mark.sweep) for row in ROWS],
)
def test_a_published_step_is_predicted_within_a_fifth(row):
    assert abs(row.error()) < 0.2
