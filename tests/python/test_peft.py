"""Real PEFT models, whose wrappers change the names of their tensors."""

import peft
import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import shardwire as sw

TOKENS = torch.tensor([[1, 2, 3]])


def llama(*adapted, **options):
    config = LlamaConfig(
        vocab_size=11,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    made = LlamaForCausalLM(config)
    if adapted:
        made = peft.get_peft_model(made, peft.LoraConfig(target_modules=list(adapted), **options))
    with torch.no_grad():
        for one in made.parameters():
            one.normal_()
    return made


def sync(trainer, generator, **options):
    with sw.Publisher(trainer, snapshot=True) as publisher:
        publisher.publish(1)
        sw.Subscriber([publisher.handle], generator, **options).pull().get()
    return generator


def assert_computes_alike(first, second):
    assert torch.equal(first(TOKENS).logits, second(TOKENS).logits)


@pytest.mark.parametrize("weights_of", [lambda model: model, lambda model: model.state_dict()])
def test_between_adapted_models(weights_of):
    trainer, generator = (llama("q_proj", modules_to_save=["lm_head"]) for _ in range(2))
    sync(weights_of(trainer), generator)
    for name, expected in trainer.state_dict().items():
        assert torch.equal(generator.state_dict()[name], expected), name


def test_adapters_are_never_left_out_in_silence():
    with pytest.raises(sw.PlanError, match="lora_A.*no destination reads it"):
        sync(llama("q_proj"), llama())
    with pytest.raises(sw.PlanError, match="lora_A.*no source offers it"):
        sync(llama(), llama("q_proj"))


@pytest.mark.parametrize("options", [{}, {"modules_to_save": ["lm_head"]}])
def test_a_merged_trainer_fills_a_plain_generator(options):
    trainer = llama("q_proj", "v_proj", **options)
    trainer.merge_adapter()
    assert_computes_alike(sync(trainer, llama(), ignore=["*.lora_*"]), trainer)
    assert_computes_alike(sync(trainer, llama()), trainer)


def test_a_merged_adapter_is_applied_neither_twice_nor_never():
    merged = llama("q_proj")
    merged.merge_adapter()
    with pytest.raises(sw.PlanError, match="lora_A.*no source offers it"):
        sync(merged, llama("q_proj"))
    with pytest.raises(sw.PlanError, match="lora_A.*unmerge_adapter"):
        sync(llama("q_proj"), merged)


@pytest.mark.parametrize("adapted", [(), ("q_proj",)])
def test_a_generator_keeps_the_adapters_that_it_ignores(adapted):
    trainer, generator = llama(*adapted), llama("o_proj")
    own = {name: one.clone() for name, one in generator.named_parameters() if "lora_" in name}
    sync(trainer, generator, ignore=["*.lora_*"])
    assert all(torch.equal(generator.get_parameter(name), one) for name, one in own.items())
    assert_computes_alike(generator.unload(), trainer.unload() if adapted else trainer)
