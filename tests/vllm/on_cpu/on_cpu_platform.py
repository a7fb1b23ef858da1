"""vLLM's CPU platform, with the CUDA platform's choice of attention backend and its graphs."""

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability, PlatformEnum


class Platform(CpuPlatform):
    _enum = PlatformEnum.OOT  # so that vLLM's layers take their plain torch code

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        validate = selected_backend.get_class().validate_configuration
        if reasons := validate(device_capability=DeviceCapability(8, 0), **attn_selector_config._asdict()):
            raise ValueError(reasons)
        return selected_backend.get_path()

    @classmethod
    def support_static_graph_mode(cls):
        return True

    @classmethod
    def get_global_graph_pool(cls):
        return None

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.parallel_config.worker_cls = "on_cpu_worker.Worker"

    @classmethod
    def get_device_communicator_cls(cls):
        return "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"
