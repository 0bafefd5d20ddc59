"""Requests and stock references for tests of a text stage's tensor inputs and outputs."""

import torch

from omnistage import Request
from tests.support.text import Stock


def of(inputs, seed=None, **params):
    return Request(inputs if isinstance(inputs, dict) else {"prompt": inputs}, seed, {"w": params})


def close(got, expected):
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)


class Reference(Stock):
    def after(self, tokens, count, **options):
        made = self.model.generate(torch.tensor([tokens]), max_new_tokens=count, **options)
        return made[0, len(tokens) :].tolist()

    @torch.no_grad()
    def read(self, tokens, **options):
        return self.model(torch.tensor([tokens]), output_hidden_states=True, **options)

    @torch.no_grad()
    def embed(self, tokens):
        return self.model.get_input_embeddings()(torch.tensor([tokens]))
