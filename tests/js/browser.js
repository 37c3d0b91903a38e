// Usage: node browser.js CHROMIUM URL FUNCTION...
// Runs each function in the page, reloading between them, and prints the last result. The page has `sdks`.
import { buildSync } from "esbuild";
import { chromium } from "playwright-core";

const [executablePath, url, ...functions] = process.argv.slice(2);
const contents = `import OpenAI from "openai"; import { DefaultChatTransport } from "ai";
  globalThis.sdks = { OpenAI, DefaultChatTransport };`;
const [sdks] = buildSync({ stdin: { contents, resolveDir: "." }, bundle: true, write: false }).outputFiles;

const browser = await chromium.launch({ executablePath, args: ["--disable-background-networking"] });
try {
  const page = await browser.newPage();
  await page.addInitScript(sdks.text);
  let result;
  for (const [index, source] of functions.entries()) {
    await (index ? page.reload() : page.goto(url));
    result = await page.evaluate(`(${source})()`);
  }
  console.log(JSON.stringify(result));
} finally {
  await browser.close();
}
