"""Other releases of vLLM, and engines that Ray hosts."""

import functools
import subprocess
import sys

import bed
import pytest

from shardwire.integrations.vllm import WeightSync


@pytest.mark.parametrize(
    "lacking", ["model_executor.model_loader.reload.plan", "v1.engine.llm_engine"]
)
def test_a_release_that_lacks_something_fails_only_where_shardwire_is_chosen(lacking):
    program = f"""
import sys
import pytest
import vllm.plugins
import shardwire as sw

sys.modules["vllm.{lacking}"] = None
vllm.plugins.load_general_plugins()
with pytest.raises(sw.Error, match="install its release 0.36"):
    from shardwire.integrations.vllm._engine import Engine
    Engine()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_ray_actor_follows_the_trainer(tmp_path):
    import ray
    import vllm

    ray.init("local", num_cpus=1, include_dashboard=False, object_store_memory=80 << 20)
    try:
        engine = ray.remote(vllm.LLM).remote(str(bed.saved(tmp_path, "llama")), **bed.ENGINE)
        with WeightSync(model := bed.tiny_model("llama"), engine) as sync:
            sync.update()
        reference = functools.partial(bed.logprobs_of, model)
        assert ray.get(engine.__ray_call__.remote(bed.logprob_error, reference)) < 1e-4
    finally:
        ray.shutdown()
