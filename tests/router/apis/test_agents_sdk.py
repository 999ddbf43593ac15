"""The OpenAI Agents SDK, on its default Responses API, in front of workers that have only chat."""

from agents import Agent, ModelSettings, OpenAIProvider, RunConfig, Runner, function_tool
from pydantic import BaseModel

from tests.mocks import gateway
from tests.router.callers import LONG, emulated


class Verdict(BaseModel):
    is_warm: bool


async def test_a_streamed_tool_round_trip_ends_in_typed_output_and_hits_the_cache():
    @function_tool
    def weather(city: str) -> str:
        """Tells the weather."""
        cities.append(city)
        return "Sunny."

    cities, settings = [], ModelSettings(tool_choice="required")
    agent = Agent(
        "A",
        instructions=LONG,
        model="mock",
        tools=[weather],
        model_settings=settings,
        output_type=Verdict,
    )
    async with emulated() as one, emulated() as two, gateway(one, two) as front:
        provider = OpenAIProvider(openai_client=front.openai)
        config = RunConfig(model_provider=provider, tracing_disabled=True)
        run = Runner.run_streamed(agent, "Is it warm?", run_config=config)
        events = [each.data.type async for each in run.stream_events() if hasattr(each, "data")]
    assert len(cities) == 1 and isinstance(run.final_output, Verdict)
    assert {"response.function_call_arguments.delta", "response.output_text.delta"} <= set(events)
    first, second = (response.usage for response in run.raw_responses)
    assert second.input_tokens_details.cached_tokens > first.input_tokens - 32
