"""LangChain's real chat models, pointed at a scripted server."""

from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI

KEY = "harbour-master-4410"


def openai(server, **options):
    return ChatOpenAI(**{"model": "gpt-4o-mini", "base_url": f"{server.url}/v1", "api_key": KEY, **options})


def anthropic(server, **options):
    return ChatAnthropic(model="scripted", base_url=server.url, api_key=KEY, max_tokens=2000, **options)
