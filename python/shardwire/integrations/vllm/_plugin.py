"""The entry point that vLLM calls in each of its processes."""

import functools
import logging

from ..._errors import Error
from . import _engine_core
from ._release import vllm_interface


@functools.cache
def register() -> None:
    """An error here would end every engine, also one that has no use for Shardwire."""
    try:
        with vllm_interface():
            from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory

            # vLLM imports the back end only for an engine that asks for it.
            WeightTransferEngineFactory.register_engine(
                "shardwire", f"{__package__}._engine", "Engine"
            )
            _engine_core.install()

            from vllm.model_executor.model_loader import register_model_loader

            from ._loader import Loader

            register_model_loader("shardwire")(Loader)
    except Error as failure:
        logging.getLogger("shardwire").warning("vLLM cannot use Shardwire: %s", failure)
