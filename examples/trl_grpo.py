"""GRPO with TRL, whose vLLM server gets each step's weights through Shardwire.

    VLLM_SERVER_DEV_MODE=1 vllm serve MODEL --host 127.0.0.1 --logprobs-mode processed_logprobs \\
        --weight-transfer-config '{"backend": "shardwire"}'
    torchrun --nproc-per-node 2 examples/trl_grpo.py --model_name_or_path MODEL --fsdp

It takes TRL's own flags, such as --max_steps, --use_peft and --use_cpu. The task needs no data set:
the model is rewarded for answering with digits.
"""

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer, ModelConfig, TrlParser, get_peft_config

from shardwire.integrations.trl import use_shardwire


def share_of_digits(completions: list[str], **_: object) -> list[float]:
    return [sum(map(str.isdigit, one)) / max(len(one), 1) for one in completions]


def main() -> None:
    parser = TrlParser((ModelConfig, GRPOConfig))
    parser.set_defaults(
        use_vllm=True,
        vllm_mode="server",
        vllm_server_host="127.0.0.1",
        max_steps=20,
        max_completion_length=16,
        logging_steps=1,
    )
    model, config = parser.parse_args_and_config()
    prompts = [f"{left} + {right} =" for left in range(30) for right in range(30)]

    use_shardwire()
    trainer = GRPOTrainer(
        model=model.model_name_or_path,
        args=config,
        reward_funcs=share_of_digits,
        train_dataset=Dataset.from_dict({"prompt": prompts}),
        peft_config=get_peft_config(model),
    )
    trainer.train()


if __name__ == "__main__":
    main()
