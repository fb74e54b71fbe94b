"""Runs TRL's trainers one after another, under torchrun. usage: trl_job.py MODEL URL FOLDER

Whenever a trainer is about to generate, it notes its own logprobs of some tokens, and the server's.
"""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import peft
import requests
import torch
import trl
import trl_grpo
from accelerate import DistributedType
from accelerate.state import AcceleratorState
from datasets import Dataset
from trl.generation.vllm_generation import VLLMGeneration

from shardwire.integrations.trl import use_shardwire

MODEL, URL, FOLDER = sys.argv[1:]
TOKENS = [4, 17, 9, 23, 5, 14, 30, 6, 7, 13, 29, 3]
OPTIONS = {
    "output_dir": FOLDER,
    "vllm_server_base_url": URL,
    "use_cpu": True,
    "bf16": False,
    "max_steps": 4,
    "learning_rate": 0.003,
    "per_device_train_batch_size": 4,
    "num_generations": 4,
    "max_completion_length": 6,
    "save_strategy": "no",
    "report_to": "none",
}
TASK = {
    "reward_funcs": trl_grpo.share_of_digits,
    "train_dataset": Dataset.from_dict({"prompt": [f"{one} + 1 =" for one in range(16)]}),
}
LORA = ["--use_peft", "--lora_dropout=0"]  # Dropout would make the trainer's logprobs random.
notes = []


def note(model):
    with torch.no_grad():
        logprobs = model(input_ids=torch.tensor([TOKENS])).logits[0].log_softmax(-1)
    request = {"prompt": TOKENS, "max_tokens": 1, "prompt_logprobs": 0}
    answer = requests.post(f"{URL}/v1/completions", json=request, timeout=100).json()
    served = answer["choices"][0]["prompt_logprobs"]
    places = list(enumerate(TOKENS))[1:]
    notes.append(
        {
            "trainer": [float(logprobs[at - 1, token]) for at, token in places],
            "server": [served[at][str(token)]["logprob"] for at, token in places],
            "kinds": sorted({type(one).__name__ for one in model.state_dict().values()}),
        }
    )


def note_and_generate(generation, *args, generate=VLLMGeneration.generate, **kwargs):
    note(generation.model)
    if generation.accelerator.is_main_process:
        assert generation.vllm_client.communicator is None
    return generate(generation, *args, **kwargs)


def example(*more):
    flags = [*more, *(f"--{key}={value}" for key, value in OPTIONS.items())]
    with mock.patch("sys.argv", ["trl_grpo.py", f"--model_name_or_path={MODEL}", *flags]):
        trl_grpo.main()


def grpo_with_fsdp2(*more):
    def allow_fsdp(state, *args, init=AcceleratorState.__init__, fsdp_plugin=None, **kwargs):
        """accelerate ignores the request for FSDP on a CPU, where PyTorch's FSDP2 works."""
        init(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin

    with mock.patch.object(AcceleratorState, "__init__", allow_fsdp):
        example("--fsdp", *more)


def grpo_with_lora():
    example(*LORA)


def grpo_with_fsdp2_and_lora():
    grpo_with_fsdp2(*LORA)


def rloo(**more):
    use_shardwire()
    config = trl.RLOOConfig(**OPTIONS, use_vllm=True, vllm_mode="server")
    trainer = trl.RLOOTrainer(MODEL, args=config, **TASK, **more)
    trainer.train()
    return trainer


def rloo_with_dora():
    """Only TRL can merge it. The copies that the ranks offer must not outlast the update."""
    trainer = rloo(peft_config=peft.LoraConfig(task_type="CAUSAL_LM", use_dora=True, lora_alpha=64))
    shards = trainer.vllm_generation._weight_transfer_engine._shards.values()
    assert shards or not trainer.accelerator.is_main_process
    assert not any(one.tensor.untyped_storage().nbytes() for one in shards)


def async_grpo():
    """Its attention needs a GPU, so it takes no steps, and only its syncs are run."""
    use_shardwire()
    with mock.patch("torch.cuda.get_device_name", return_value="CPU"):
        trainer = trl.AsyncGRPOTrainer(MODEL, args=trl.AsyncGRPOConfig(**OPTIONS), **TASK)
    trainer.model.set_attn_implementation("eager")
    if trainer.accelerator.is_main_process:
        trainer.weight_transfer.init_weight_transfer()
    for _ in range(4):
        trainer._sync_weight()
        note(trainer.model)
        with torch.no_grad():
            for one in trainer.model.parameters():
                one.mul_(1.05)


VLLMGeneration.generate = note_and_generate
GRPO = grpo_with_fsdp2, grpo_with_lora, grpo_with_fsdp2_and_lora
for case in *GRPO, rloo, rloo_with_dora, async_grpo:
    notes.clear()
    with mock.patch.dict(os.environ):
        case()
    torch.distributed.barrier()
    if torch.distributed.get_rank() == 0:
        Path(FOLDER, f"{case.__name__}.json").write_text(json.dumps(notes))
    AcceleratorState._reset_state(reset_partial_state=True)
torch.distributed.destroy_process_group()
