// node fuzz.js SECONDS: the client's parser against eventsource-parser, and its resuming against cuts at any byte.
import assert from "node:assert/strict";
import { createParser } from "eventsource-parser";
import { EventParser, readEvents, resumableFetch } from "../../gateway/web/client.js";

const PIECES = ["\n", "\r", "\r\n", "\n\n", "data:", "data", "data: x\n\n", "event: e\n", ": c", "id: 1", "id", " ", ":", "好", "😀"];
const TEXTS = ["a", "好😀", "", "[DONE] ", "error", "\u2028", "id: 9", ": ping"];

let seed;
const below = (limit) => (seed = (Math.imul(seed, 1103515245) + 12345) >>> 0, Math.floor((seed / 2 ** 32) * limit));
const pick = (choices) => choices[below(choices.length)];

function inPieces(whole) {
  const pieces = [];
  for (let at = 0; at < whole.length; ) pieces.push(whole.slice(at, (at += 1 + below(12))));
  return pieces;
}

function parsesAsAnotherParserDoes() {
  // The other waits for what follows a last CR.
  const text = `${Array.from({ length: below(40) }, () => pick(PIECES)).join("")}.`;
  const [ours, theirs] = [new EventParser(), []];
  createParser({ onEvent: ({ event, data }) => theirs.push([event || "message", data]) }).feed(text);
  const events = inPieces(text).flatMap((piece) => ours.feed(piece));
  assert.deepEqual(events.map(({ event, data }) => [event, data]), theirs);
}

async function losesAndRepeatsNothing() {
  const [hasIds, lineEnd] = [below(2), pick(["\n", "\r\n"])];
  const values = Array.from({ length: 1 + below(8) }, () => JSON.stringify({ text: pick(TEXTS) }));
  values.push(hasIds ? "[DONE]" : '{"finishReason": "STOP"}');
  const beat = hasIds ? ": ping\n" : lineEnd.repeat(2);
  const wire = (value, number) =>
    `${below(3) ? "" : beat}data: ${value}${lineEnd}${hasIds ? `id: S.${number}${lineEnd}` : ""}${lineEnd}`;
  const headers = { "Content-Type": "text/event-stream", "Gateway-Stream-Id": "S", "Gateway-Stream-Url": "/S" };

  async function fetch(url) {
    const after = Number(new URL(url).searchParams.get("after"));
    if (after === values.length) return new Response(null, { status: 204 });
    const bytes = new TextEncoder().encode(values.map((value, index) => wire(value, index + 1)).slice(after).join(""));
    // Some event always gets through, since the client would otherwise back off.
    const isCut = below(3) > 0;
    const least = Buffer.from(bytes).indexOf(lineEnd.repeat(2), Buffer.from(bytes).indexOf("data")) + 2 * lineEnd.length;
    const pieces = inPieces(isCut ? bytes.slice(0, least + below(bytes.length)) : bytes);
    const pull = (out) => (pieces.length ? out.enqueue(pieces.shift()) : isCut ? out.error(new Error("cut")) : out.close());
    return new Response(new ReadableStream({ pull }, { highWaterMark: 0 }), { headers });
  }

  const got = [];
  for await (const { data } of readEvents(await resumableFetch("http://gateway.test/", { fetch }))) got.push(data);
  assert.deepEqual(got, values);
}

const end = Date.now() + Number(process.argv[2]) * 1000;
let runs = 0;
for (; Date.now() < end; runs++) {
  try {
    seed = runs;
    for (let time = 0; time < 10; time++) parsesAsAnotherParserDoes();
    await losesAndRepeatsNothing();
  } catch (error) {
    console.error(`seed ${runs}`);
    throw error;
  }
}
console.log(`${runs} runs`);
