"""The entry point that vLLM calls in each of its processes."""

from . import _engine_core
from ._release import vllm_interface


def register() -> None:
    """vLLM imports the back end only for an engine that asks for it."""
    with vllm_interface():
        from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
        from vllm.model_executor.model_loader import register_model_loader

        register_engine = WeightTransferEngineFactory.register_engine
    if _engine_core.is_installed():
        return
    # This comes first, so that there is no back end if it fails.
    _engine_core.install()
    register_engine("shardwire", f"{__package__}._engine", "Engine")

    from ._loader import Loader

    register_model_loader("shardwire")(Loader)
