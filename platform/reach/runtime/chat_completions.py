"""A client for an OpenAI-compatible chat endpoint whose model answers with one JSON object."""

from dataclasses import dataclass, field
from typing import Any

from reach.protocol import json_codec
from reach.protocol.errors import InvalidInput, Unavailable

MAX_REPLY_BYTES = 1024 * 1024
MAX_DETAIL_CHARS = 300


class ModelError(Unavailable):
    """A request to a model failed. `detail` quotes the endpoint or the model, so it is kept out of `message`."""

    def __init__(self, message: str, detail: str = "") -> None:
        super().__init__(message)
        self.detail = detail


class ModelConnectionError(ModelError):
    """The connection could not be opened, or was lost."""


class ModelTimeoutError(ModelError):
    """The reply did not arrive within `timeout_s`."""


class ModelStatusError(ModelError):
    """The endpoint answered with a status other than 200."""

    def __init__(self, message: str, detail: str, status: int, retry_after_header: str) -> None:
        super().__init__(message, detail)
        self.status, self.retry_after_header = status, retry_after_header


class ModelReplyError(ModelError):
    """The model refused, or its reply does not have the requested form."""


@dataclass(frozen=True)
class ChatEndpoint:
    url: str  # The part before /chat/completions, such as http://127.0.0.1:8000/v1.
    model: str
    key: str | None = field(default=None, repr=False)
    timeout_s: float = 20.0

    def __post_init__(self) -> None:
        if not self.url.startswith(("http://", "https://")):
            raise InvalidInput(f"{self.url!r} is not a model's address; write it like http://127.0.0.1:8000/v1.")

    async def request_object(self, instructions: str, prompt: str) -> dict[str, Any]:
        """Send one request, and return the JSON object in the model's answer. Raises ModelError, and never retries."""
        messages = [{"role": "system", "content": instructions}, {"role": "user", "content": prompt}]
        reply = await self._post(
            {"model": self.model, "messages": messages, "response_format": {"type": "json_object"}}
        )
        try:
            choice = json_codec.decode(reply)["choices"][0]
            content, refusal = choice["message"].get("content") or "", choice["message"].get("refusal")
            content = content.rpartition("</think>")[2]  # Some servers leave a model's reasoning in its answer.
        except ValueError, LookupError, TypeError, AttributeError:
            message = f"The endpoint of the model {self.model} did not answer with a chat completion in JSON."
            raise ModelReplyError(message, self._format_detail(reply.decode(errors="replace"))) from None
        if refusal or choice.get("finish_reason") == "content_filter":
            raise ModelReplyError(f"The model {self.model} refused to answer.", self._format_detail(refusal or content))
        try:
            # Some models wrap their JSON in a code fence, whatever they are asked.
            answer: dict[str, Any] = json_codec.decode(content[content.index("{") : content.rindex("}") + 1])
        except ValueError:
            cause = "reached its token limit" if choice.get("finish_reason") == "length" else "did not answer in JSON"
            raise ModelReplyError(f"The model {self.model} {cause}.", self._format_detail(content)) from None
        return answer

    async def _post(self, body: dict[str, Any]) -> bytes:
        import aiohttp  # Keeps `import reach_agent` fast.

        headers = {"Content-Type": "application/json", **({"Authorization": f"Bearer {self.key}"} if self.key else {})}
        reply = bytearray()
        try:
            async with aiohttp.request(
                "POST",
                self.url.rstrip("/") + "/chat/completions",
                data=json_codec.encode(body),
                headers=headers,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(total=self.timeout_s),
            ) as response:
                async for chunk in response.content.iter_any():
                    reply += chunk
                    if len(reply) > MAX_REPLY_BYTES:
                        raise ModelReplyError(f"The reply of the model {self.model} is over {MAX_REPLY_BYTES} bytes.")
        except TimeoutError as error:
            raise ModelTimeoutError(f"The model {self.model} did not answer within {self.timeout_s:g} s.") from error
        except (aiohttp.ClientError, OSError, ValueError) as error:  # ValueError: the URL or the key cannot be sent.
            raise ModelConnectionError(f"Cannot reach the model {self.model} ({type(error).__name__}).") from error
        if response.status != 200:
            raise ModelStatusError(
                f"The endpoint of the model {self.model} answered {response.status}.",
                self._format_detail(reply.decode(errors="replace")),
                response.status,
                response.headers.get("Retry-After", ""),
            )
        return bytes(reply)

    def _format_detail(self, text: object) -> str:
        """Return the start of `text` as one printable line, without the key, which some endpoints echo."""
        line = " ".join((str(text).replace(self.key, "***") if self.key else str(text)).split())
        return "".join(filter(str.isprintable, line[:MAX_DETAIL_CHARS]))
