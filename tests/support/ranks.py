"""Serves a tiny diffusion family on several ranks, and compares it with the stock pipeline."""

from pathlib import Path

from omnistage import SyncOrchestrator
from tests.families import FAMILIES, TOLERANCE, gap
from tests.support import together

WITNESS = f"{Path(__file__).parent / 'rank_witness.py'}:Witness"


class Painter:
    """A tiny stock pipeline, and a stage `p` that serves a copy of it."""

    def __init__(self, name, folder):
        self.family = FAMILIES[name]
        self.pipe = self.family.build()
        self.pipe.save_pretrained(folder)
        self.folder = str(folder)

    def stage(self, parallel, **options):
        own = {"type": "diffusion", "model": self.folder, "defaults": self.family.defaults}
        return (
            own | {"parallel": parallel, "worker_extension": WITNESS, "rows_per_step": 8} | options
        )

    def serve(self, parallel, **options):
        return SyncOrchestrator({"stages": {"p": self.stage(parallel, **options)}})

    def check(self, omni, count=4, **params):
        """Submit unlike requests at once, check each against stock, and return the results."""
        requests = [self.family.request(i, **params) for i in range(count)]
        results = together(omni, requests)
        for request, result in zip(requests, results, strict=True):
            self.check_one(request, result)
        return results

    def check_one(self, request, result):
        if isinstance(result, Exception):
            raise result
        request.params["p"].pop("lora", None)
        made = getattr(result["p"], self.family.output)[0]
        assert gap(made, self.family.stock(self.pipe, request)) <= TOLERANCE

    @property
    def weight_bytes(self):
        parts = [part for part in self.pipe.components.values() if hasattr(part, "parameters")]
        return sum(weight.nbytes for part in parts for weight in part.parameters())
