"""Real parts for the tests: a gateway, an upstream that a test speaks for, and raw callers."""

import asyncio


async def until(condition, seconds=20):
    """Wait for something that has no event of its own, and return it."""
    async with asyncio.timeout(seconds):
        while not (result := condition()):
            await asyncio.sleep(0.005)
    return result
