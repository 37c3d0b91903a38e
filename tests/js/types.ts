// Compiled, never run: the client's types fit the SDKs'.
import Anthropic from "@anthropic-ai/sdk";
import { DefaultChatTransport } from "ai";
import OpenAI from "openai";
import { ResumeError, createRenderer, reattach, resumableFetch, streamEvents } from "../../gateway/web/client.js";

new OpenAI({ fetch: resumableFetch });
new Anthropic({ fetch: resumableFetch });
new DefaultChatTransport({ fetch: resumableFetch });

const renderer = createRenderer((text) => (document.body.textContent = text));
try {
  for await (const { data } of streamEvents("/chat", { body: "{}", remember: "chat" })) renderer.append(data);
} catch (error) {
  if (error instanceof ResumeError && error.status === 410) renderer.reset();
}
// @ts-expect-error There may be nothing to reattach to.
(await reattach("chat")).body;
