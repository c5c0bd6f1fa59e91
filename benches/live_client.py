"""An open-loop HTTP client: each request starts at its scheduled time, whether or not earlier ones have ended."""

import asyncio
import time
from dataclasses import dataclass


@dataclass(frozen=True)
class ScheduledRequest:
    offset_seconds: float
    path: str


async def _measure_latency(port: int, path: str) -> float:
    start = time.perf_counter()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(f"GET {path} HTTP/1.0\r\nHost: 127.0.0.1:{port}\r\n\r\n".encode())
    response = await reader.read()
    latency = time.perf_counter() - start
    writer.close()
    if not response.startswith(b"HTTP/1.1 200"):
        raise RuntimeError(f"GET {path} returned {response[:40]!r}")
    return latency


async def _send_requests(port: int, schedule: list[ScheduledRequest]) -> list[float]:
    start = time.perf_counter()
    tasks = []
    for request in schedule:
        await asyncio.sleep(start + request.offset_seconds - time.perf_counter())
        tasks.append(asyncio.create_task(_measure_latency(port, request.path)))
    return await asyncio.gather(*tasks)


def measure_latencies(port: int, schedule: list[ScheduledRequest]) -> list[float]:
    """Returns the latency of each request, in seconds. `schedule` is sorted by time."""
    return asyncio.run(_send_requests(port, schedule))
