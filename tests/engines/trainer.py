"""A trainer of two ranks under FSDP2, in processes of its own."""

import bed
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardwire as sw
from shardwire.integrations.vllm import AdapterSync, WeightSync


class Rank(sw.Actor):
    def __init__(self):
        dist.init_process_group("gloo")
        self.mesh = init_device_mesh("cpu", (dist.get_world_size(),))

    @sw.endpoint
    def build(self, kind, lora=None, **changes):
        self.model = model = bed.tiny_model(kind, **changes)
        layers = model.model.layers
        if lora:
            import peft

            self.model = peft.get_peft_model(
                model, peft.LoraConfig(init_lora_weights=False, **lora)
            )
        for part in (*layers, self.model):
            fully_shard(part, mesh=self.mesh)
        trained = [one for one in self.model.parameters() if one.requires_grad]
        self.optimizer = torch.optim.Adam(trained, lr=0.003)

    @sw.endpoint
    def make_publisher(self, **options):
        self.publisher = sw.Publisher(self.model, replicated="*bias", **options)
        return self.publisher.handle

    @sw.endpoint
    def make_sync(self, engines, **options):
        self.sync = WeightSync(self.model, engines, **options)

    @sw.endpoint
    def make_adapter_sync(self, engines, name):
        self.sync = AdapterSync(self.model, engines, name)

    @sw.endpoint
    def step(self):
        tokens = torch.randint(250, (2, 32))
        self.model(tokens, labels=tokens).loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    @sw.endpoint
    def logprobs(self, tokens):
        return bed.logprobs_of(self.model, tokens)

    @sw.endpoint
    def state(self):
        return {name: one.full_tensor() for name, one in self.model.state_dict().items()}

    @sw.endpoint
    def call_on(self, owner, method, *args):
        return getattr(getattr(self, owner), method)(*args)


class Trainer:
    def __init__(self, ranks):
        self.ranks = ranks

    def start(self, kind, snapshot=False, **changes):
        """Gives the handles of a new model's publishers."""
        self.ranks.build.call(kind, **changes).get()
        return self.ranks.make_publisher.call(snapshot=snapshot).get()

    def step(self):
        self.ranks.step.call().get()

    def publish_step(self, version):
        self.ranks.call_on.call("publisher", "retract").get()
        self.step()
        self.ranks.call_on.call("publisher", "publish", version).get()

    def sync(self, method, *args):
        return self.ranks.call_on.call("sync", method, *args).get()[0]

    def logprobs(self, tokens):
        return self.ranks.logprobs.call(tokens).get()[0]

    def state(self):
        return self.ranks.state.call().get()[0]
