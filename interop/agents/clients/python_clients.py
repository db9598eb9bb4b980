"""Runs in the clients' environment: `python_clients.py MODEL CLIENT [forced]`.

The client runs a tool loop, whole and then streamed, and prints one JSON line for each. With
`forced`, the first turn must call the tool, for a model too small to decide that by itself.
"""

import asyncio
import json
import sys
from typing import Literal

MODEL, CLIENT, *OPTIONS = sys.argv[1:]
FORCED = "forced" in OPTIONS
QUESTION = "What is the weather in Paris?"
MAX_TOKENS = 60  # only with `forced`
# A small model closes its JSON only if the schema leaves it no choice.
Place = Literal["Paris", "Rome"] if FORCED else str

calls = []


def look_up(q: Place) -> str:
    """Look up the weather in a city."""
    calls.append(q)
    return "It is sunny."


async def openai_agents(stream):
    from agents import Agent, ModelSettings, Runner, function_tool

    forced = ModelSettings(tool_choice="look_up", max_tokens=MAX_TOKENS, temperature=0)
    settings = {"model_settings": forced} if FORCED else {}
    # It reads what comes before the first slash as a provider.
    agent = Agent(name="agent", model=f"openai/{MODEL}", tools=[function_tool(look_up)], **settings)
    if not stream:
        return (await Runner.run(agent, QUESTION)).final_output
    result = Runner.run_streamed(agent, QUESTION)
    async for _ in result.stream_events():
        pass
    return result.final_output


async def pydantic_ai(provider, stream):
    from pydantic_ai import Agent

    async def drain(context, events):
        async for _ in events:
            pass

    agent = Agent(f"{provider}:{MODEL}", tools=[look_up])
    return (await agent.run(QUESTION, event_stream_handler=drain if stream else None)).output


async def langchain_anthropic(stream):
    from langchain_anthropic import ChatAnthropic
    from langchain_core.tools import tool

    settings = {"max_tokens": MAX_TOKENS, "temperature": 0} if FORCED else {}
    model, wrapped = ChatAnthropic(model=MODEL, streaming=stream, **settings), tool(look_up)
    history = [("user", QUESTION)]
    for turn in range(5):
        choice = "look_up" if FORCED and not turn else None
        # vLLM holds arguments to their schema only if the tool is strict.
        bound = model.bind_tools([wrapped], tool_choice=choice, strict=FORCED or None)
        answer = await bound.ainvoke(history)
        if not answer.tool_calls:
            return answer.text
        history += [answer, *map(wrapped.invoke, answer.tool_calls)]
    raise RuntimeError("the loop did not end")


CLIENTS = {
    "openai-agents": openai_agents,
    "pydantic-ai/responses": lambda stream: pydantic_ai("openai", stream),
    "pydantic-ai/messages": lambda stream: pydantic_ai("anthropic", stream),
    "langchain-anthropic": langchain_anthropic,
}


async def main():
    for stream in (False, True):
        calls.clear()
        text = await CLIENTS[CLIENT](stream)
        print(json.dumps({"text": text, "calls": calls}), flush=True)


asyncio.run(main())
