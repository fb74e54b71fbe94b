"""Calls a vLLM engine from a trainer, which need not have vLLM installed."""

import json
import os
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

    def pause(self) -> None:
        self._invoke("sleep", 0, "keep")

    def resume(self) -> None:
        self._invoke("wake_up", ["scheduling"])

    def listed_models(self) -> set[tuple[str, str]]:
        """The name and path of each model and adapter. Only a server keeps such a list."""
        return set()

    def list_adapter(self, name: str, path: str) -> None:
        """The callers of an `LLM` name an adapter in each request, so it needs no list."""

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
            raise ArgumentError(f"the engine '{url}' is not a URL; write it as http://HOST:PORT")
        self.key = self._url = url.rstrip("/").removesuffix("/v1")
        self._timeout = timeout

    def call(self, method: str, **request: Any) -> None:
        self.post(method, request)

    def ask_workers(self, method: str, *args: str) -> list[Any]:
        answer = self.post("collective_rpc", {"method": method, "args": args})
        return list(json.loads(answer)["results"])

    def pause(self) -> None:
        self.post("pause?mode=keep&clear_cache=false", {})

    def resume(self) -> None:
        self.post("resume", {})

    def listed_models(self) -> set[tuple[str, str]]:
        listed = json.loads(self.post("v1/models", None))["data"]
        return {(one["id"], one["root"]) for one in listed}

    def list_adapter(self, name: str, path: str) -> None:
        if (name, path) not in self.listed_models():
            body = {"lora_name": name, "lora_path": path, "load_inplace": True}
            self.post("v1/load_lora_adapter", body, needs="VLLM_ALLOW_RUNTIME_LORA_UPDATING")

    def post(self, path: str, body: Any, needs: str = "VLLM_SERVER_DEV_MODE") -> bytes:
        """With no body it is a GET. The server has the path only if the variable `needs` is set."""
        headers = {"Content-Type": "application/json"}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"{self._url}/{path}", data, headers)
        # vLLM asks for its key only under /v1. A redirect must not take the key to another host.
        if path.startswith("v1/") and (key := os.environ.get("VLLM_API_KEY")):
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        try:
            with urllib.request.urlopen(request, timeout=self._timeout) as response:
                return bytes(response.read())
        except urllib.error.HTTPError as refusal:
            if refusal.code == 404:
                raise ArgumentError(
                    f"{self._url} does not serve /{path}; start vllm serve with {needs}=1"
                ) from None
            if refusal.code == 401:
                raise ArgumentError(
                    f"{self._url} requires an API key for /{path}; set VLLM_API_KEY in this "
                    "process to the key of that server"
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


def offer_weights(engine: Any, timeout: float = 300) -> list[str]:
    """Has a running engine offer its weights, so that a new engine can start from them.

    Pass the result as `"replica"` in the new engine's `model_loader_extra_config`. For a server you
    can pass its URL there instead, and the new engine makes this call itself.

    The running engine goes on decoding. The offer lasts until its weights change or go to sleep,
    and calling this again before then returns the same offer. An update waits for a copy that is
    under way, for at most the engine's `max_hold` setting.

    Args:
        engine: A `vllm.LLM`, a Ray actor of one, or the URL of `vllm serve`. It must have been
            started with the `shardwire` weight transfer back end.
        timeout: Seconds to wait for a server's answer. It has no effect on other kinds of engine.

    Returns:
        One handle for each of the engine's workers, in hexadecimal.

    Raises:
        TypeError: `engine` is none of the kinds above.
        ArgumentError: The URL does not begin with `http://` or `https://`, or the server was
            started without `VLLM_SERVER_DEV_MODE=1`.
        PeerLostError: The server does not answer in time.
        ActorError: The server refuses, because it lacks the back end, its weights are asleep or
            incomplete, or it is of a kind that cannot be copied. A `vllm.LLM` or a Ray actor raises
            the refusal as vLLM or Ray passes it on.

    Threads:
        It blocks until every worker has made its offer. With a URL or a Ray actor, any thread may
        call it. With a `vllm.LLM`, no other thread may be using that object.
    """
    return client_of(engine, timeout).ask_workers("shardwire_offer")
