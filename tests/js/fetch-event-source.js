// Usage: node fetch-event-source.js BASE_URL SCRIPT. Prints the events that it saw, once it stops by itself.
import library from "@microsoft/fetch-event-source";

// It expects a page.
globalThis.window = globalThis;
globalThis.document = { addEventListener() {}, removeEventListener() {} };

const [base, script] = process.argv.slice(2);
const events = [];
await library.fetchEventSource(`${base}/v1/chat/completions`, {
  method: "POST",
  headers: { "x-demo": script },
  body: JSON.stringify({ model: "m", stream: true }),
  onmessage: (event) => events.push(event),
});
console.log(JSON.stringify(events));
