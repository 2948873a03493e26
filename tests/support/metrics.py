"""Reads metrics with Prometheus's own parser."""

from prometheus_client.parser import text_string_to_metric_families


def samples(text):
    """Maps each sample's name and the values of its labels to its value."""
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
