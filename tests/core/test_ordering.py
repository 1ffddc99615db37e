import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from pymc_bridge.core.ordering import log_ordered_probability


def chance(distribution):
    return log_ordered_probability(lambda places: distribution.cdf(places[:, None, None]))


@settings(max_examples=20, deadline=None)
@given(gap=st.floats(-2, 6), centre=st.floats(-1e3, 1e3), power=st.integers(-6, 6))
def test_two_normals_at_any_place_and_scale(gap, centre, power):
    pair = stats.norm(
        10.0**power * np.array([centre, centre + gap]), 10.0**power * np.array([1, 2])
    )
    assert chance(pair) == pytest.approx(stats.norm.logcdf(gap / 5**0.5), abs=1e-4)


def test_rows_of_racing_exponentials():
    rates = np.array([[1.0, 2, 3, 4], [5, 0.1, 1, 0.3]])
    remaining = np.cumsum(rates[:, ::-1], axis=1)[:, ::-1]
    assert chance(stats.expon(0, 1 / rates)) == pytest.approx(
        np.log(rates / remaining).sum(), abs=1e-4
    )


@pytest.mark.parametrize(
    "values", [stats.norm([9, -9]), stats.poisson([1, 2]), stats.norm(0, [1, -1])]
)
def test_what_the_grid_cannot_resolve_is_not_a_number(values):
    assert np.isnan(chance(values))
