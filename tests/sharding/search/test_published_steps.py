import pytest

from benchmarks.published_steps import ROWS

_IN_EVERY_RUN = (ROWS[0], ROWS[5])


def marks_of(row):
    slow_attention = pytest.mark.xfail(
        reason="Predicted a third too fast; its time is nearly all attention.", strict=True
    )
    return [pytest.mark.sweep] * (row not in _IN_EVERY_RUN) + [slow_attention] * ("65,536" in row.name)


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("row", [pytest.param(row, id=row.name, marks=marks_of(row)) for row in ROWS])
def test_a_published_step_is_predicted_within_a_fifth(row):
    assert abs(row.error()) < 0.2
