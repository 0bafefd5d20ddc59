"""The model's name, and the playground's files."""

import openai
import pytest

from tests.support.server import (
    refusal,
    user,
)


def test_the_pipeline_is_the_one_model(talking):
    assert [model.id for model in talking.openai.models.list()] == ["pipeline"]
    assert talking.openai.models.retrieve("pipeline").owned_by == "omnistage"
    with pytest.raises(openai.NotFoundError, match="this server has 'pipeline'") as caught:
        talking.openai.chat.completions.create(model="gpt-5", messages=user("hello"))
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")


def test_the_playground_serves_its_own_files_and_no_others(talking):
    page = talking.http.get("/")
    assert "script-src 'self'; style-src 'self';" in page.headers["content-security-policy"]
    for name, kind in (("main.js", "text/javascript"), ("style.css", "text/css")):
        assert f'"playground/{name}"' in page.text
        assert talking.http.get(f"/playground/{name}").headers["content-type"].startswith(kind)
    for name in ("index.html", "absent.js", "..%2Fapp.py"):
        refusal(talking.http.get(f"/playground/{name}"), 404)
