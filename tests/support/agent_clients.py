"""Run in the harness environment: each client, with its defaults, streams a loop of tool calls against a server.

It prints, as JSON, the cities that each asked about and its last answer.
"""

import asyncio
import json
import sys

URL, KEY, NAME = sys.argv[1:4]
QUESTION = "What is the weather in Paris and Köln?"
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "parameters": PARAMETERS}
asked = []


def weather(city: str) -> str:
    """Today's weather in a city."""
    asked.append(city)
    return f"Rain in {city}"


def chat_loop(complete):
    messages = [{"role": "user", "content": QUESTION}]
    while (message := complete(messages=messages, tools=[{"type": "function", "function": FUNCTION}])).tool_calls:
        messages.append(message)
        for call in message.tool_calls:
            result = weather(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return message.content


def openai_chat():
    import openai

    def complete(**fields):
        with openai.OpenAI(base_url=f"{URL}/v1", api_key=KEY).chat.completions.stream(model=NAME, **fields) as stream:
            return stream.get_final_completion().choices[0].message

    return chat_loop(complete)


def openai_responses():
    import openai

    client, items = openai.OpenAI(base_url=f"{URL}/v1", api_key=KEY), [{"role": "user", "content": QUESTION}]
    while True:
        with client.responses.stream(model=NAME, input=items, tools=[{"type": "function", **FUNCTION}]) as stream:
            response = stream.get_final_response()
        if (call := response.output[-1]).type != "function_call":
            return response.output_text
        result = weather(**json.loads(call.arguments))
        items += [*response.output, {"type": "function_call_output", "call_id": call.call_id, "output": result}]


def anthropic_messages():
    import anthropic

    client, messages = anthropic.Anthropic(base_url=URL, api_key=KEY), [{"role": "user", "content": QUESTION}]
    fields = {"model": NAME, "tools": [{"name": "weather", "input_schema": PARAMETERS}]}
    while True:
        with client.messages.stream(max_tokens=1024, messages=messages, **fields) as stream:
            streamed = stream.get_final_message()
        whole = client.messages.with_raw_response.create(max_tokens=1024, messages=messages, **fields)
        usage = anthropic.types.Message.model_validate(whole.http_response.json()).usage
        count = client.messages.count_tokens(messages=messages, **fields)
        assert count.input_tokens == usage.input_tokens + usage.cache_read_input_tokens
        if streamed.stop_reason != "tool_use":
            return streamed.content[-1].text
        call = streamed.content[-1]
        result = {"type": "tool_result", "tool_use_id": call.id, "content": weather(**call.input)}
        messages += [{"role": "assistant", "content": streamed.content}, {"role": "user", "content": [result]}]


def openai_agents():
    import agents
    import openai

    agents.set_tracing_disabled(True)
    agents.set_default_openai_client(openai.AsyncOpenAI(base_url=f"{URL}/v1", api_key=KEY), use_for_tracing=False)

    async def run():
        agent = agents.Agent("Guide", instructions="Be brief.", model=f"openai/{NAME}", tools=[tool])
        result = agents.Runner.run_streamed(agent, QUESTION)
        async for _ in result.stream_events():
            pass
        return result.final_output

    tool = agents.function_tool(weather)
    return asyncio.run(run())


def lite_llm(provider, address):
    import litellm

    def complete(**fields):
        chunks = litellm.completion(f"{provider}/{NAME}", api_base=address, api_key=KEY, stream=True, **fields)
        return litellm.stream_chunk_builder(list(chunks)).choices[0].message

    return chat_loop(complete)


def langchain(**options):
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(base_url=f"{URL}/v1", api_key=KEY, model=NAME, **options).bind_tools([weather])
    messages = [("user", QUESTION)]
    while True:
        first, *rest = model.stream(messages)
        if not (message := sum(rest, first)).tool_calls:
            return message.text
        messages.append(message)
        for call in message.tool_calls:
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": weather(**call["args"])})


def pydantic_ai(api):
    from pydantic_ai import Agent
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    async def listen(_, events):
        async for _ in events:
            pass

    if api == "messages":
        model = AnthropicModel(NAME, provider=AnthropicProvider(base_url=URL, api_key=KEY))
    else:
        kind = OpenAIChatModel if api == "chat" else OpenAIResponsesModel
        model = kind(NAME, provider=OpenAIProvider(base_url=f"{URL}/v1", api_key=KEY))
    return asyncio.run(Agent(model, tools=[weather]).run(QUESTION, event_stream_handler=listen)).output


CLIENTS = {
    "openai chat": openai_chat,
    "openai responses": openai_responses,
    "anthropic": anthropic_messages,
    "openai-agents": openai_agents,
    "litellm chat": lambda: lite_llm("openai", f"{URL}/v1"),
    "litellm messages": lambda: lite_llm("anthropic", URL),
    "langchain chat": langchain,
    "langchain responses": lambda: langchain(use_responses_api=True),
    **{f"pydantic-ai {api}": lambda api=api: pydantic_ai(api) for api in ("chat", "responses", "messages")},
}

if __name__ == "__main__":
    report = {}
    for name, client in CLIENTS.items():
        try:
            answer = client()
        except Exception as error:
            answer = repr(error)
        report[name], asked[:] = [*asked, answer], []
    print(json.dumps(report))
