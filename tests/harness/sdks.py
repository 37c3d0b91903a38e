"""The official SDKs, each as a generator of an answer's text."""

import anthropic
import ollama
import openai
from google import genai

from tests.harness.programs import node

MESSAGES = [{"role": "user", "content": "Hello"}]


def _openai(url, headers):
    return openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0, default_headers=headers)


async def openai_chat(url, headers):
    async with _openai(url, headers) as client:
        async for chunk in await client.chat.completions.create(model="m", messages=MESSAGES, stream=True):
            yield chunk.choices[0].delta.content or ""


async def openai_responses(url, headers):
    async with _openai(url, headers) as client, client.responses.stream(model="m", input="Hello") as events:
        async for event in events:
            if event.type == "response.output_text.delta":
                yield event.delta


async def anthropic_messages(url, headers):
    client = anthropic.AsyncAnthropic(base_url=url, api_key="unused", max_retries=0, default_headers=headers)
    async with client, client.messages.stream(model="m", max_tokens=99, messages=MESSAGES) as events:
        async for text in events.text_stream:
            yield text


async def gemini(url, headers):
    async with genai.Client(api_key="unused", http_options={"base_url": url, "headers": headers}).aio as client:
        async for chunk in await client.models.generate_content_stream(model="m", contents="Hello"):
            yield chunk.text or ""


async def ollama_chat(url, headers):
    async with ollama.AsyncClient(url, headers=headers) as client:
        async for part in await client.chat("m", MESSAGES, stream=True):
            yield part.message.content


PYTHON = {
    openai_chat: openai.APIError,
    openai_responses: openai.APIError,
    anthropic_messages: anthropic.APIError,
    gemini: genai.errors.APIError,
    ollama_chat: ollama.ResponseError,
}
JS = ["openai-chat", "openai-responses", "anthropic", "gemini"]
VERCEL = ["vercel-chat", "vercel-responses", "vercel-anthropic", "vercel-ui"]


async def ask(client, url, script, **headers):
    """The text that arrived, and the error that was raised."""
    if isinstance(client, str):
        result = await node("sdks.js", client, url, script, *headers)
        return result["text"], result["error"]
    text = ""
    try:
        async for piece in client(url, {"x-demo": script, **headers}):
            text += piece
    except PYTHON[client] as error:
        return text, str(error)
    return text, None
