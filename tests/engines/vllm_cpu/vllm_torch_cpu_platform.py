from unittest import mock

from vllm.platforms.cpu import CpuPlatform


class TorchCpuPlatform(CpuPlatform):
    """vLLM's CPU platform, on the no-Triton runner that it uses for Arm."""

    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        return True

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def check_and_update_config(cls, config):
        with mock.patch("vllm.triton_utils.HAS_TRITON", True):
            super().check_and_update_config(config)
        config.compilation_config.custom_ops = ["none"]
