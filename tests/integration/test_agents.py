"""Each client finishes a loop of call, result and typed answer."""

from typing import Literal

import anthropic
import openai
import pydantic
import pytest

MODEL, QUESTION = "smol", "What is the weather in Paris?"
ASKED = [{"role": "user", "content": QUESTION}]


class Place(pydantic.BaseModel):
    """Get the weather in a city."""

    city: str


class Report(pydantic.BaseModel):
    """The weather."""

    city: str
    sky: Literal["sunny", "rainy", "snowy"]


def check(answer):
    assert (type(answer), answer.city) == (Report, "Paris")


@pytest.fixture
def cities():
    """Lists the arguments of the tool's calls."""
    return []


@pytest.fixture
def get_weather(cities):
    def get_weather(city: str) -> str:
        """Get the weather in a city."""
        cities.append(city)
        return f"It is rainy in {city}."

    yield get_weather
    assert set(cities) == {"Paris"}


def test_openais_chat_completions(get_weather):
    parse, tools = openai.OpenAI().chat.completions.parse, [weather_tool()]
    said = (
        parse(model=MODEL, messages=ASKED, tools=tools, tool_choice="required").choices[0].message
    )
    results = [
        {
            "role": "tool",
            "tool_call_id": c.id,
            "content": get_weather(c.function.parsed_arguments.city),
        }
        for c in said.tool_calls
    ]
    reply = parse(model=MODEL, messages=[*ASKED, said, *results], response_format=Report)
    check(reply.choices[0].message.parsed)


def test_openais_responses_streamed(get_weather):
    stream, tools = openai.OpenAI().responses.stream, [weather_tool()]
    with stream(model=MODEL, input=QUESTION, tools=tools, tool_choice="required") as events:
        first = events.get_final_response()
    results = [
        {
            "type": "function_call_output",
            "call_id": c.call_id,
            "output": get_weather(c.parsed_arguments.city),
        }
        for c in first.output
    ]
    with stream(
        model=MODEL, input=results, previous_response_id=first.id, text_format=Report
    ) as events:
        check(events.get_final_response().output_parsed)


def test_anthropics_messages(get_weather):
    messages, common = anthropic.Anthropic().messages, {"model": MODEL, "max_tokens": 200}
    tools = [anthropic.beta_tool(get_weather).to_dict()]
    with messages.stream(
        **common, messages=ASKED, tools=tools, tool_choice={"type": "any"}
    ) as events:
        calls = events.get_final_message().content
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": get_weather(**call.input)}
        for call in calls
    ]
    chat = [*ASKED, {"role": "assistant", "content": calls}, {"role": "user", "content": results}]
    check(messages.parse(**common, messages=chat, output_format=Report).parsed_output)


def test_pydantic_ai(get_weather):
    from pydantic_ai import Agent

    agent = Agent(f"openai:{MODEL}", tools=[get_weather], output_type=Report)
    check(agent.run_sync(QUESTION).output)


def test_openai_agents(get_weather):
    from agents import Agent, Runner, function_tool

    tools = [function_tool(get_weather)]
    agent = Agent(name="Weather", model=MODEL, tools=tools, output_type=Report)
    check(Runner.run_sync(agent, QUESTION).final_output)


def test_langchains_agent(get_weather):
    from langchain.agents import create_agent

    agent = create_agent(f"openai:{MODEL}", [get_weather], response_format=Report)
    check(agent.invoke({"messages": ASKED})["structured_response"])


@pytest.mark.parametrize("method", ["json_schema", "function_calling", "json_mode"])
def test_langchains_structured_output(method):
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model=MODEL).with_structured_output(Report, method=method)
    asked = 'Repeat this JSON: {"city": "Paris", "sky": "rainy"}'
    check(model.invoke(asked))


def weather_tool():
    return openai.pydantic_function_tool(Place, name="get_weather")
