"""verl's own workers and manager on Ray, with what a test needs to steer and watch them."""

import asyncio
import ctypes
import json
from pathlib import Path
from unittest import mock

import ray
import torch
import verl
from omegaconf import OmegaConf
from torch.distributed.tensor import DTensor
from verl.checkpoint_engine import CheckpointEngineManager, CheckpointEngineWorker
from verl.models.transformers import monkey_patch
from verl.single_controller.base.decorator import Dispatch, register
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.engine_workers import ActorRolloutRefWorker
from verl.workers.rollout import RolloutReplica
from verl_cpu import Recorder, describe


def allocated_memory():
    """From glibc. The resident size would also count freed blocks that malloc has kept."""

    class Counts(ctypes.Structure):
        _fields_ = [("all", ctypes.c_size_t * 10)]

    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = Counts
    _, _, _, _, mapped, _, _, in_heaps, _, _ = mallinfo2().all
    return mapped + in_heaps


class Trainer(ActorRolloutRefWorker):
    def __init__(self, config):
        super().__init__(config, "actor")
        # verl would name one back end for the CPU and one for the device, which is the CPU again.
        torch.distributed.init_process_group("gloo")
        # verl would import a class that the installed TRL no longer has.
        monkey_patch.is_trl_available = lambda: False

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def step(self):
        engine = self.actor.engine
        for one in engine.module.parameters():
            one.grad = torch.ones_like(one) if one.requires_grad else None
        engine.optimizer.step()

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def exported(self):
        """What verl's own engines would send."""
        tensors, _ = self.actor.engine.get_per_tensor_param()
        return sorted([name, describe(tensor)] for name, tensor in tensors)

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def export_by(self, export):
        """`export(rank, tensors)` changes the tensors, as an engine of another kind may."""
        engine = self.actor.engine
        vars(engine).pop("get_per_tensor_param", None)
        own = engine.get_per_tensor_param
        self.memory = []

        def watched():
            for one in export(self.rank, own()[0]):
                self.memory.append(allocated_memory())
                yield one

        if export:
            engine.get_per_tensor_param = lambda: (watched(), None)

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def growth_of_memory(self):
        return max(self.memory) - self.memory[0]

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def allow_gathering(self, is_allowed):
        mock.patch.stopall()
        if not is_allowed:
            mock.patch.object(
                DTensor, "full_tensor", side_effect=AssertionError("gathered")
            ).start()

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def use_merged_lora(self):
        self.config.model.lora_rank, self.config.model.lora.merge = 4, True
        self.config.model.target_modules = ["q_proj", "o_proj"]
        with mock.patch.object(self, "set_dispatch_collect"):  # It may be called only once.
            self.init_model()


class Replica(RolloutReplica):
    def get_ray_class_with_init_args(self):
        return RayClassWithInitArgs(
            ray.remote(CheckpointEngineWorker), self.config, None, Recorder(self.file)
        )

    def rollout_worker_use_gpu(self):
        return False

    async def launch_servers(self):
        pass

    def received(self):
        return json.loads(self.file.read_text())


def pool(size):
    return RayResourcePool([size], use_gpu=False, max_colocate_count=1)


def configuration(model):
    defaults = OmegaConf.load(
        Path(verl.__file__).parent / "trainer/config/_generated_ppo_trainer.yaml"
    )
    flags = f"""
        model.path={model} model.use_remove_padding=false
        model.override_config.attn_implementation=eager
        actor.strategy=fsdp2 actor.fsdp_config.strategy=fsdp2 actor.optim.lr=0.01
        actor.optim.total_training_steps=100 actor.ppo_micro_batch_size_per_gpu=1
        rollout.name=vllm rollout.tensor_model_parallel_size=1
        rollout.log_prob_micro_batch_size_per_gpu=1
        rollout.checkpoint_engine.backend=shardwire
        rollout.checkpoint_engine.update_weights_bucket_megabytes=1
    """
    defaults.merge_with_dotlist([f"actor_rollout_ref.{one}" for one in flags.split()])
    return defaults.actor_rollout_ref


def start(folder):
    """Gives the manager of two FSDP2 ranks and two replicas, for the model in that folder."""
    config = configuration(folder)
    worker = RayClassWithInitArgs(ray.remote(Trainer), config)
    trainers = RayWorkerGroup(pool(2), worker, use_gpu=False, device_name="cpu")
    replicas = [Replica(number, config.rollout, None) for number in range(2)]
    for number, replica in enumerate(replicas):
        replica.file = folder / f"{number}.json"
        asyncio.run(replica.init_colocated(pool(1)))
    trainers.init_model()
    engine = omega_conf_to_dataclass(config.rollout.checkpoint_engine)
    return CheckpointEngineManager(engine, trainers, replicas)
