"""Reads /metrics with Prometheus's own parser."""

from prometheus_client.parser import text_string_to_metric_families


class Scrape:
    def __init__(self, text):
        families = list(text_string_to_metric_families(text))
        self.samples = [sample for family in families for sample in family.samples]
        self.series = {(each.name, *sorted(each.labels.items())) for each in self.samples}

    def __call__(self, name, **labels):
        """The sum of the series with these labels. The name itself must exist."""
        found = [sample for sample in self.samples if sample.name == name]
        assert found, f"no {name}"
        return sum(each.value for each in found if labels.items() <= each.labels.items())

    def by(self, name, *labels):
        """Those that are not zero, summed by the values of `labels`."""
        sums = {}
        for sample in self.samples:
            if sample.name == name and sample.value:
                key = "/".join(sample.labels[label] for label in labels)
                sums[key] = sums.get(key, 0) + sample.value
        return sums


async def scrape(fleet, path="/metrics"):
    reply = await fleet.proxy.http.get(path)
    assert reply.headers["content-type"].startswith("text/plain; version=0.0.4")
    return Scrape(reply.text)
