"""GRPO with two FSDP2 trainer ranks in fp32, and generators in a fused bf16 layout.

The model learns to answer sums with just the number. After every step, the generators fetch only
what has changed, switch to the new weights between two tokens, and verify them against the
trainer's. Halfway through, one generator is killed and replaced.

    python examples/grpo.py [--model NAME_OR_FOLDER] [--steps N]
"""

import argparse
import asyncio
import hashlib
import os
import random
import re
import signal
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from fused_llama import Cache, FusedLlama
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, logging

import shardwire as sw

TRAINERS, GENERATORS = 2, 2
QUESTIONS, GROUP, NEW_TOKENS = 4, 8, 4  # For each generator in each step.


@dataclass
class Rollouts:
    tokens: torch.Tensor
    log_probs: torch.Tensor  # Of the new tokens.
    is_counted: torch.Tensor  # False after the end of an answer.
    rewards: torch.Tensor


def reward(answer: str, total: int) -> float:
    """Gives up to 1: half for starting with the right number, and half for using only digits."""
    answer = answer.strip()
    is_right = re.match(rf"{total}\b", answer) is not None
    return is_right / 2 + sum(map(str.isdigit, answer)) / max(len(answer), 1) / 2


def digest(engine: FusedLlama) -> str:
    summary = hashlib.sha256()
    for tensor in engine.parameters():
        summary.update(tensor.data.view(torch.uint8).cpu().numpy())
    return summary.hexdigest()


def use_device(index: int, gpus_needed: int) -> torch.device:
    logging.disable_progress_bar()
    torch.set_num_threads(max(len(os.sched_getaffinity(0)) // 2, 1))
    if torch.cuda.device_count() < gpus_needed:
        return torch.device("cpu")
    torch.cuda.set_device(index % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


class Trainer(sw.Actor):
    def __init__(self, name: str, learning_rate: float) -> None:
        self.device = use_device(sw.current_rank(), gpus_needed=TRAINERS)
        dist.init_process_group("gloo" if self.device.type == "cpu" else "nccl")
        mesh = init_device_mesh(self.device.type, (TRAINERS,))
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        for part in [*self.model.model.layers, self.model]:
            fully_shard(part, mesh=mesh, reshard_after_forward=False)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=learning_rate, fused=True)
        self.publisher = sw.Publisher(self.model, snapshot=True, dtype=torch.bfloat16, deltas=True)
        self.reference = FusedLlama(self.model.config, torch.bfloat16)

    @sw.endpoint
    def handle(self) -> sw.PublisherHandle:
        return self.publisher.handle

    @sw.endpoint
    def publish(self, version: int) -> str:
        """Publishes, and returns the hash that generators should get, computed by PyTorch alone."""
        self.publisher.publish(version)
        state = self.model.state_dict().items()
        self.reference.load_weights((name, one.bfloat16().full_tensor()) for name, one in state)
        return digest(self.reference)

    @sw.endpoint
    def train(self, batches: list[Rollouts]) -> None:
        batch = batches[sw.current_rank() % len(batches)]
        tokens, old, is_counted, rewards = (one.to(self.device) for one in vars(batch).values())
        groups = rewards.view(-1, GROUP)
        advantages = (groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-4)
        logits = self.model(tokens[:, :-1], logits_to_keep=NEW_TOKENS, use_cache=False).logits
        new = logits.log_softmax(2).gather(2, tokens[:, -NEW_TOKENS:, None]).squeeze(2)
        ratio, advantages = (new - old).exp(), advantages.view(-1, 1)
        gains = torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
        (-gains[is_counted].mean()).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


class Generator(sw.Actor):
    def __init__(self, name: str, sources: list[sw.PublisherHandle]) -> None:
        self.device = use_device(TRAINERS + sw.current_rank(), gpus_needed=1)
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.engine = FusedLlama(AutoConfig.from_pretrained(name), torch.bfloat16).to(self.device)
        self.subscriber = sw.Subscriber(sources, self.engine, loader=self.engine.load_weights)
        self.digests = {self.subscriber.pull().get(): digest(self.engine)}
        self.subscriber.verify().get()
        self.is_generating = False
        self.pulls_while_generating = 0
        self.follower = asyncio.create_task(self.follow())
        torch.manual_seed(seed := sw.current_rank() + GENERATORS * sw.context().generation)
        self.chance = random.Random(seed)

    async def follow(self) -> None:
        """Fetches each new version in the background, and then switches to it."""
        while True:
            await self.subscriber.available(newer_than=self.subscriber.version)
            await self.subscriber.stage()
            version = self.subscriber.commit()
            self.pulls_while_generating += self.is_generating
            await self.subscriber.verify()
            self.digests[version] = digest(self.engine)

    def prompt(self, first: int, second: int) -> list[int]:
        return list(self.tokenizer.encode(f"Two numbers: {first} + {second} = "))

    @sw.endpoint
    async def generate(self) -> Rollouts:
        sums = [(self.chance.randrange(5), self.chance.randrange(5)) for _ in range(QUESTIONS)]
        prompts = torch.tensor([self.prompt(*pair) for pair in sums], device=self.device)
        tokens, log_probs = [prompts.repeat_interleave(GROUP, 0)], []
        cache: Cache = []
        self.is_generating = True
        for _ in range(NEW_TOKENS):
            choices = self.engine(tokens[-1], cache).log_softmax(1)
            tokens.append(choices.exp().multinomial(1))
            log_probs.append(choices.gather(1, tokens[-1]))
            await asyncio.sleep(0.01)  # New weights may be committed here.
        self.is_generating = False
        answers = torch.cat(tokens[1:], 1)
        is_end = answers == self.tokenizer.eos_token_id
        is_counted = is_end.cumsum(1) == is_end.int()
        texts = [
            self.tokenizer.decode(one[kept], skip_special_tokens=True)
            for one, kept in zip(answers, is_counted, strict=True)
        ]
        rewards = [reward(text, sum(sums[i // GROUP])) for i, text in enumerate(texts)]
        parts = [torch.cat(tokens, 1), torch.cat(log_probs, 1), is_counted, torch.tensor(rewards)]
        return Rollouts(*(one.cpu() for one in parts))

    @sw.endpoint
    def last_pull(self) -> dict[str, Any]:
        return self.subscriber.last_pull

    @sw.endpoint
    async def report(self, version: int) -> tuple[dict[int, str], int]:
        """Waits for `version`. Returns each version's hash, and how many arrived mid-answer."""
        while version not in self.digests:
            await asyncio.wait([self.follower], timeout=0.01)
            if self.follower.done():
                self.follower.result()
        return self.digests, self.pulls_while_generating


def of_the_living(pending: sw.Future[list[Any]], procs: sw.ProcMesh) -> list[Any]:
    """Returns the results of the generators that answered, and respawns those that died."""
    try:
        return pending.get()
    except sw.PeerLostError as failure:
        for rank, why in failure.errors.items():
            print(f"replacing a generator: {why}")
            procs.slice(generators=rank).respawn()
        return [one for one in failure.results if one is not None]


def run(options: argparse.Namespace, training: sw.ProcMesh, generating: sw.ProcMesh) -> None:
    trainers = training.spawn("trainer", Trainer, options.model, options.learning_rate)
    digests = {0: trainers.publish.call(0).get()[0]}
    generators = generating.spawn(
        "generator", Generator, options.model, trainers.handle.call().get()
    )
    pending = generators.generate.call()
    for step in range(1, options.steps + 1):
        batches = of_the_living(pending, generating)
        print(f"step {step}: reward {torch.cat([one.rewards for one in batches]).mean():.3f}")
        trainers.train.call(batches).get()
        pending = generators.generate.call()
        digests[step] = trainers.publish.call(step).get()[0]
        reports = generators.report.call(step).get()
        for held, _ in reports:
            if not held.items() <= digests.items():
                raise SystemExit(f"a generator's weights differ from the trainer's at step {step}")
        pulled = generators.last_pull.call().get()[0]
        moved, patched = pulled["wire_bytes"] / 1e6, pulled["patched_bytes"] / 1e6
        print(f"  {moved:.3g} MB moved, with {patched:.3g} MB patched")
        if step == options.steps // 2:
            os.kill(generating.states()[-1]["pid"], signal.SIGKILL)
            pending = generators.generate.call()
    for rank, (held, mid_answer) in enumerate(reports):
        print(
            f"generator {rank}: versions {min(held)} to {max(held)} were exact, and {mid_answer} "
            "came while it generated"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--learning-rate", type=float, default=3e-5)
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    with (
        sw.spawn_procs({"fsdp": TRAINERS}) as training,
        sw.spawn_procs({"generators": GENERATORS}) as generating,
    ):
        run(options, training, generating)


if __name__ == "__main__":
    main()
