// Usage: node sdks.js CLIENT BASE_URL SCRIPT [resumable]. Prints {text, error} as JSON.
import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import Anthropic from "@anthropic-ai/sdk";
import { GoogleGenAI } from "@google/genai";
import { DefaultChatTransport, streamText } from "ai";
import OpenAI from "openai";
import { resumableFetch } from "../../gateway/web/client.js";

const [client, base, script, resumable] = process.argv.slice(2);
const headers = { "x-demo": script };
const messages = [{ role: "user", content: "Hello" }];
const fetch = resumable ? resumableFetch : undefined;
const options = { apiKey: "unused", maxRetries: 0, defaultHeaders: headers, fetch };
const openai = () => new OpenAI({ ...options, baseURL: `${base}/v1` });
const provider = { apiKey: "unused", baseURL: `${base}/v1`, headers, fetch };
const vercel = (model) => streamText({ model, messages, maxRetries: 0, onError() {} }).textStream;
globalThis.AI_SDK_LOG_WARNINGS = false;

const clients = {
  async *"openai-chat"() {
    for await (const chunk of await openai().chat.completions.create({ model: "m", messages, stream: true }))
      yield chunk.choices[0]?.delta.content ?? "";
  },
  async *"openai-responses"() {
    for await (const event of openai().responses.stream({ model: "m", input: "Hello" }))
      if (event.type === "response.output_text.delta") yield event.delta;
  },
  async *anthropic() {
    const api = new Anthropic({ ...options, baseURL: base });
    for await (const event of await api.messages.create({ model: "m", max_tokens: 99, messages, stream: true }))
      if (event.type === "content_block_delta") yield event.delta.text;
  },
  async *gemini() {
    const api = new GoogleGenAI({ apiKey: "unused", httpOptions: { baseUrl: base, headers } });
    for await (const chunk of await api.models.generateContentStream({ model: "m", contents: "Hello" }))
      yield chunk.text ?? "";
  },
  "vercel-chat": () => vercel(createOpenAI(provider).chat("m")),
  "vercel-responses": () => vercel(createOpenAI(provider).responses("m")),
  "vercel-anthropic": () => vercel(createAnthropic(provider)("m")),
  async *"vercel-ui"() {
    const transport = new DefaultChatTransport({ api: `${base}/api/ui-chat`, headers, fetch });
    for await (const part of await transport.sendMessages({ chatId: "c", messages: [], trigger: "submit-message" })) {
      if (part.type === "error") throw new Error(part.errorText);
      if (part.type === "text-delta") yield part.delta;
    }
  },
};

const result = { text: "", error: null };
try {
  for await (const piece of clients[client]()) result.text += piece;
} catch (error) {
  result.error = String(error.message);
}
console.log(JSON.stringify(result));
