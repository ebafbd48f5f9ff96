"""The base of the clients that run beside the workload, each on its own thread and event loop."""

import asyncio
import random
import threading
import traceback
from contextlib import suppress

import httpx2

TIMEOUT_S = 6  # A half-open connection never answers.
RETRY_INTERVAL_S = 0.5


class BackgroundClient(threading.Thread):
    """Runs `generate_work`, and the tasks that it starts, until the context exits. `errors` has their exceptions."""

    def __init__(self, cluster, seed, **http_options):
        super().__init__(daemon=True)
        self.errors = []
        self.is_sending = self._is_running = True
        self._cluster = cluster
        self._random = random.Random(seed)
        self._tasks = set()
        self._http_options = {"timeout": TIMEOUT_S, "trust_env": False, **http_options}

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self._is_running = False
        self.join()

    def run(self):
        asyncio.run(self._run_tasks())

    async def _run_tasks(self):
        async with httpx2.AsyncClient(**self._http_options) as self._web:
            self.start_task(self.generate_work())
            while self._is_running:
                await asyncio.sleep(0.1)
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    def start_task(self, coroutine):
        def handle_completion(task):
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self.errors.append(f"{type(self).__name__} raised {''.join(traceback.format_exception(error)[-2:])}")

        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(handle_completion)

    def choose_hub_url(self):
        return self._random.choice(self._cluster.hub_urls)

    async def request_until_answered(self, method, path, key=None, build_headers=dict, **options):
        """Send the request to either hub until one answers with a status below 500, and return that response."""
        while True:
            headers = build_headers() | ({"Authorization": f"Bearer {key}"} if key else {})
            with suppress(httpx2.TransportError):
                response = await self._web.request(method, self.choose_hub_url() + path, headers=headers, **options)
                if response.status_code < 500:
                    return response
            await asyncio.sleep(RETRY_INTERVAL_S)
