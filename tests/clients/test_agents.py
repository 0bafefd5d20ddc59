"""OpenAI's Agents SDK and LangChain, unmodified, against a server of SmolLM2."""

import asyncio

import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

from tests.support import SMOL
from tests.support.openai_types import strictly
from tests.support.server import events, serving

pytestmark = pytest.mark.system
QUESTION = "What is the temperature in Oslo?"
TYPES = {  # By route: of a whole answer, and of an event.
    "/v1/responses": (Response, ResponseStreamEvent),
    "/v1/chat/completions": (ChatCompletion, ChatCompletionChunk),
}


class Report(pydantic.BaseModel):
    """A city's temperature."""

    city: str
    degrees: int


@pytest.fixture(scope="module")
def server():
    with serving(SMOL) as running:
        yield running


@pytest.fixture
def checked():
    """Check a response that a client has read. The test must give it at least one."""
    seen = []

    def check(response):
        whole, event = TYPES[response.url.path]
        assert response.status_code == 200, response.text
        if response.headers["content-type"] == "application/json":
            seen.append(strictly(whole, response.json()))
        else:
            seen.extend(strictly(event, each) for each in events(response) if each != "[DONE]")

    yield check
    assert seen


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("use_responses", [True, False])
def test_an_agent_calls_a_tool_and_returns_a_typed_output(server, checked, use_responses, streamed):
    import agents

    agents.set_tracing_disabled(True)
    cities = []

    @agents.function_tool
    def get_temperature(city: str) -> str:
        """Get the current temperature in a city."""
        cities.append(city)
        return f"It is 17 degrees in {city}."

    agent = agents.Agent(
        "Forecaster",
        instructions="You report the weather.",
        model=f"openai/{SMOL}",  # The SDK reads what precedes the first slash as a provider.
        tools=[get_temperature],
        output_type=Report,
        model_settings=agents.ModelSettings(tool_choice="required", temperature=0),
    )

    async def check(response):
        await response.aread()
        checked(response)

    async def run():
        http = openai.DefaultAsyncHttpxClient(event_hooks={"response": [check]})
        where = {"base_url": f"{server.url}/v1", "api_key": "none", "max_retries": 0}
        async with openai.AsyncOpenAI(**where, http_client=http) as client:
            provider = agents.MultiProvider(
                openai_client=client, openai_use_responses=use_responses
            )
            config = agents.RunConfig(model_provider=provider)
            if not streamed:
                return await agents.Runner.run(agent, QUESTION, run_config=config)
            result = agents.Runner.run_streamed(agent, QUESTION, run_config=config)
            assert [event async for event in result.stream_events()]
            return result

    assert asyncio.run(run()).final_output == Report(city="Oslo", degrees=17)
    assert cities == ["Oslo"]


@pytest.fixture(params=[False, True], ids=["chat", "responses"])
def chain(request, server, checked):
    from langchain_openai import ChatOpenAI

    def check(response):
        response.read()
        checked(response)

    with openai.DefaultHttpxClient(event_hooks={"response": [check]}) as http:
        where = {"base_url": f"{server.url}/v1", "api_key": "none", "http_client": http}
        yield ChatOpenAI(model=SMOL, **where, temperature=0, use_responses_api=request.param)


def test_langchain_binds_tools(chain):
    from langchain_core.messages import HumanMessage, SystemMessage
    from langchain_core.tools import tool

    @tool
    def get_temperature(city: str) -> str:
        """Get the current temperature in a city."""
        return f"It is 17 degrees in {city}."

    calling = chain.bind_tools([get_temperature], tool_choice="any")
    first, *rest = calling.stream(QUESTION)
    for message in (sum(rest, first), answer := calling.invoke(QUESTION)):
        calls = [(call["name"], call["args"]) for call in message.tool_calls]
        assert calls == [("get_temperature", {"city": "Oslo"})]
    asked = SystemMessage("You report the weather."), HumanMessage(QUESTION)
    history = [*asked, answer, get_temperature.invoke(answer.tool_calls[0])]
    assert "17" in chain.bind_tools([get_temperature]).invoke(history).text


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_langchain_gets_structured_output(chain, method):
    reporter = chain.with_structured_output(Report, method=method)
    found = reporter.invoke("It is 17 degrees in Oslo. Report the city and the degrees.")
    assert found == Report(city="Oslo", degrees=17)
