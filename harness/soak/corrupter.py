"""Corrupts a fraction of the sandbox's responses to the proxy, with faults that the sandbox does not have."""

import asyncio
import random
import re
from collections import Counter
from collections.abc import Callable

CORRUPTION_RATE = 0.004
INVALID_VALUES = [b"", b"-1", b"soon", b"Fri, 31 Dec 9999 23:59:59 GMT", b"1900000000", b"%d" % (2**64 - 1)]


async def write_invalid_quota_headers(response: bytes, proxy: asyncio.Transport) -> None:
    names = (b"x-ratelimit-limit", b"x-ratelimit-remaining", b"x-ratelimit-reset", b"retry-after")
    status_line, remainder = re.sub(rb"(?im)^(%s):.*\n" % b"|".join(names), b"", response).split(b"\r\n", 1)
    invalid_headers = [b"%s: %s" % (name, random.choice(INVALID_VALUES)) for name in names]
    proxy.write(b"\r\n".join([status_line, *invalid_headers, b"connection: close", remainder]))


async def write_truncated(response: bytes, proxy: asyncio.Transport) -> None:
    proxy.write(response[:-10])


async def write_slowly(response: bytes, proxy: asyncio.Transport) -> None:
    for byte in response:
        if proxy.is_closing():
            return
        proxy.write(bytes([byte]))
        await asyncio.sleep(0.2)


async def write_unbounded_body(_response: bytes, proxy: asyncio.Transport) -> None:
    proxy.write(b"HTTP/1.1 503 Endless\r\ncontent-type: text/html\r\n\r\n")
    while not proxy.is_closing():
        proxy.write(b"x" * 65536)
        await asyncio.sleep(0.01)


async def write_non_http(_response: bytes, proxy: asyncio.Transport) -> None:
    proxy.write(b"220 mail ready\r\n")


class ResponseCorrupter:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.edit_response: Callable[[bytes], bytes] = lambda response: response
        self._tasks: set[asyncio.Task[None]] = set()

    def forward_response(self, response: bytes, proxy: asyncio.Transport) -> None:
        """The sandbox writes each response in one call, so `response` is complete."""
        if random.random() >= CORRUPTION_RATE:
            proxy.write(self.edit_response(response))
            return
        corruptions = [write_invalid_quota_headers, write_truncated, write_slowly, write_non_http]
        # An oversized response is never retried, so in place of an error it would leave the message undelivered.
        if response.startswith(b"HTTP/1.1 2"):
            corruptions.append(write_unbounded_body)
        corrupt = random.choice(corruptions)
        self.counts[corrupt.__name__] += 1
        self._tasks.add(task := asyncio.create_task(corrupt(response, proxy)))
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: proxy.close())
