// Usage: node browser.js CHROMIUM URL FUNCTION. Opens the page, runs the function in it, and prints the result.
import { chromium } from "playwright-core";

const [executablePath, url, source] = process.argv.slice(2);
const browser = await chromium.launch({ executablePath, args: ["--disable-background-networking"] });
try {
  const page = await browser.newPage();
  await page.goto(url);
  console.log(JSON.stringify(await page.evaluate(`(${source})()`)));
} finally {
  await browser.close();
}
