// The client's parser beside eventsource-parser: the median of alternating rounds.
import { createRequire } from "node:module";
import { EventParser } from "../gateway/web/client.js";

const { createParser } = createRequire(new URL("../tests/js/", import.meta.url))("eventsource-parser");

const event = (text, number) =>
  `data: {"id":"chatcmpl-0123456789abcdefghijklmnopqrs","object":"chat.completion.chunk","created":1700000000,` +
  `"choices":[{"index":0,"delta":{"content":"${text}"},"finish_reason":null}]}\nid: 0123456789abcdefghijkl.${number}\n\n`;
const events = (count) => Array.from({ length: count }, (_, number) => event("你好", number));
// As a decoder gives them: each a flat string of its own.
const decoded = (pieces) => pieces.map((piece) => Buffer.from(piece).toString());
const inReads = (text, size) => text.match(new RegExp(`[^]{1,${size}}`, "g"));

const inputs = {
  "1,000 events, a read each": events(1000),
  "10,000 events, a read each": events(10_000),
  "1,000 events in 64 KB reads": inReads(events(1000).join(""), 65536),
  "10,000 events in 64 KB reads": inReads(events(10_000).join(""), 65536),
  "one 2 MB line in 16 KB reads": inReads(event("A".repeat(2e6), 1), 16384),
  "one 20 MB line in 16 KB reads": inReads(event("A".repeat(2e7), 1), 16384),
};

// Each looks at the end of every event's data, so that no work is left undone in a lazy string.
const parsers = {
  client(reads) {
    let sum = 0;
    const parser = new EventParser();
    for (const read of reads) for (const { data } of parser.feed(read)) sum += data.charCodeAt(data.length - 1);
    return sum;
  },
  "eventsource-parser"(reads) {
    let sum = 0;
    const parser = createParser({ onEvent: ({ data }) => (sum += data.charCodeAt(data.length - 1)) });
    for (const read of reads) parser.feed(read);
    return sum;
  },
};

console.log(`\n${"parsers: ms".padEnd(34)}${Object.keys(parsers).map((name) => name.padStart(20)).join("")}`);
for (const [title, pieces] of Object.entries(inputs)) {
  const [reads, times, sums] = [decoded(pieces), Object.values(parsers).map(() => []), new Set()];
  for (let round = 0; round < 41; round++)
    for (const [index, parse] of Object.values(parsers).entries()) {
      const start = performance.now();
      sums.add(parse(reads));
      times[index].push(performance.now() - start);
    }
  if (sums.size !== 1) throw new Error(`the parsers disagree on ${title}`);
  console.log(`  ${title.padEnd(32)}${times.map((all) => all.sort((a, b) => a - b)[20].toFixed(2).padStart(20)).join("")}`);
}
