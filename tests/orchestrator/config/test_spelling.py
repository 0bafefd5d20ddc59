"""A key is refused as a misspelling only if it is plainly one."""

import pytest

from omnistage.orchestrator.config.spelling import is_misspelling


@pytest.mark.parametrize(
    "pair",
    [
        "titel title",
        "aproved approved",
        "Title title",
        "imageUrl image_url",
        "max_tokns max_tokens",
        "catagory category",
        "image images",
    ],
)
def test_these_are_misspellings(pair):
    first, second = pair.split()
    assert is_misspelling(first, second) and is_misspelling(second, first)


@pytest.mark.parametrize(
    "pair",
    [
        "prompt prompt_2",
        "prompt2 prompt3",
        "prompt negative_prompt",
        "score_a score_b",
        "text next",
        "mask task",
        "min_length max_length",
        "x X",
        "height weight",
        "valid invalid",
        "size side",
    ],
)
def test_these_are_different_keys(pair):
    assert not is_misspelling(*pair.split())
