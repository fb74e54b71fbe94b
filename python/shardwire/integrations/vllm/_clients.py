"""Calls a vLLM engine from a trainer, which need not have vLLM installed."""

import json
import urllib.error
import urllib.request
from typing import Any

from ..._errors import ActorError, ArgumentError, PeerLostError
from ..._wrappers import is_instance


class Client:
    """For an `LLM` in this process."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self.key: str | None = None
        """The same on all the ranks that name one engine."""

    def call(self, method: str, **request: Any) -> None:
        """Calls one of the methods of vLLM's weight transfer."""
        if method == "finish_weight_update":
            self._invoke(method, request.get("weight_version"))
        else:
            self._invoke(method, *([request] if request else []))

    def ask_workers(self, method: str, *args: str) -> list[Any]:
        return list(self._invoke("collective_rpc", method, None, args))

    def pause(self, clears_cache: bool) -> None:
        self._invoke("sleep", 0, "keep")

    def resume(self) -> None:
        self._invoke("wake_up", ["scheduling"])

    def _invoke(self, method: str, *args: Any) -> Any:
        return getattr(self._engine, method)(*args)


class RayClient(Client):
    """For an `LLM` that is a Ray actor."""

    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        self.key = engine._actor_id.hex()

    def _invoke(self, method: str, *args: Any) -> Any:
        return getattr(self._engine, method).remote(*args).future().result()


class HttpClient(Client):
    """For `vllm serve`."""

    def __init__(self, url: str, timeout: float) -> None:
        if not url.startswith(("http://", "https://")):
            raise ArgumentError(f"the engine '{url}' is no URL; write it as http://HOST:PORT")
        self.key = self._url = url.rstrip("/").removesuffix("/v1")
        self._timeout = timeout

    def call(self, method: str, **request: Any) -> None:
        self.post(method, request)

    def ask_workers(self, method: str, *args: str) -> list[Any]:
        answer = self.post("collective_rpc", {"method": method, "args": args})
        return list(json.loads(answer)["results"])

    def pause(self, clears_cache: bool) -> None:
        self.post(f"pause?mode=keep&clear_cache={clears_cache}", {})

    def resume(self) -> None:
        self.post("resume", {})

    def post(self, path: str, body: Any) -> bytes:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{self._url}/{path}", json.dumps(body).encode(), headers)
        try:
            with urllib.request.urlopen(request, timeout=self._timeout) as response:
                return bytes(response.read())
        except urllib.error.HTTPError as refusal:
            if refusal.code == 404:
                raise ArgumentError(
                    f"{self._url} does not serve /{path}; start vllm serve with "
                    "VLLM_SERVER_DEV_MODE=1"
                ) from None
            cause = refusal.read().decode(errors="replace")
            raise ActorError(f"{self._url}/{path} failed: {cause}") from None
        except OSError as failure:
            raise PeerLostError(
                f"{self._url} does not answer ({failure}); check that vllm serve is running there"
            ) from None


def client_of(engine: Any, timeout: float) -> Client:
    if isinstance(engine, str):
        return HttpClient(engine, timeout)
    if is_instance(engine, "ray.actor", "ActorHandle"):
        return RayClient(engine)
    if is_instance(engine, "vllm.entrypoints.llm", "LLM"):
        return Client(engine)
    raise TypeError(
        f"an engine is a {type(engine).__name__}; pass the URL of vllm serve, a vllm.LLM, or a Ray "
        "actor of one"
    )
