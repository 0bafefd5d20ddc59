"""Our counters and histograms give the text that prometheus_client's own would."""

import prometheus_client as stock
from hypothesis import given
from hypothesis import strategies as st

from omnistage.server.series import Counters, Histograms

BOUNDS = [0.001, 0.25, 1, 16]


def samples(families):
    listed = (sample for family in families for sample in family.samples)
    return [sample[:3] for sample in listed if not sample.name.endswith("_created")]


@given(st.lists(st.tuples(st.sampled_from("ab"), st.sampled_from(BOUNDS) | st.floats(0, 20))))
def test_samples_equal_the_librarys(observations):
    histograms, counters = Histograms("h", "", "stage", BOUNDS), Counters("c", "", "stage", "n")
    histogram = stock.Histogram("omnistage_h", "", ["stage"], buckets=BOUNDS, registry=None)
    counter = stock.Counter("omnistage_c", "", ["stage", "n"], registry=None)
    for stage, value in observations:
        histograms[stage].observe(value)
        histogram.labels(stage).observe(value)
        counters[stage, 200] += value
        counter.labels(stage, 200).inc(value)
    assert samples([histograms.family()]) == samples(histogram.collect())
    assert samples([counters.family()]) == samples(counter.collect())
