// Uses one provider of the Vercel AI SDK, and prints what it saw. Arguments: the base URL, and the provider's name.

import net from "node:net";

import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import { Output, generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

// Every connection passes through here before it is made, so nothing leaves this machine.
const refusedHosts = [];
const connect = net.Socket.prototype.connect;
net.Socket.prototype.connect = function (...args) {
  const { host } = args.flat()[0];
  if (host !== "127.0.0.1") {
    refusedHosts.push(host);
    throw new Error(`${host} is not loopback`);
  }
  return connect.apply(this, args);
};

const [baseURL, provider] = process.argv.slice(2);
const settings = { baseURL, apiKey: "unused" };
const model = {
  responses: createOpenAI(settings),
  chat: createOpenAI(settings).chat,
  compatible: createOpenAICompatible({ ...settings, name: "skein", supportsStructuredOutputs: true }),
  anthropic: createAnthropic(settings),
}[provider]("tiny");

let streamed = "";
for await (const text of streamText({ model, prompt: "Count to 10." }).textStream) {
  streamed += text;
}

const get_weather = tool({
  description: "Get the weather",
  inputSchema: z.object({ city: z.string() }),
  execute: ({ city }) => (city === "Oslo" ? { temperature: -3 } : null),
});
const prompt = "What is the weather in Oslo?";
const loop = streamText({ model, prompt, tools: { get_weather }, stopWhen: stepCountIs(2) });
const afterTool = await loop.text;

const messages = [{ role: "user", content: "My name is Marika." }];
messages.push(...(await generateText({ model, messages })).response.messages);
messages.push({ role: "user", content: "What is my name?" });
const name = (await generateText({ model, messages })).text;

const output = Output.object({ schema: z.object({ freezing: z.boolean() }) });
const structured = (await generateText({ model, prompt, output })).output;

console.log(JSON.stringify({ streamed, afterTool, name, structured, refusedHosts }));
