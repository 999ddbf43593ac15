"""Gets a model onto this machine, and shares the machine out between workers."""

from pathlib import Path

from huggingface_hub import snapshot_download

from worker.settings import WorkerOptions

MODEL_FILES = ["*.safetensors", "*.json", "*.jinja", "*.txt", "*.model"]
OTHER_FORMATS = ["*/*", "consolidated*"]  # The same weights again, for ONNX and other runtimes.
NATIVE_BFLOAT16 = ("avx512_bf16", "amx_bf16")
"""With either, it is about twice as fast as float32. Without, it is emulated and slower."""


def download(model: str) -> None:
    """Fill the Hugging Face cache once, with progress bars, before the workers all want it."""
    if not Path(model).is_dir():
        snapshot_download(model, allow_patterns=MODEL_FILES, ignore_patterns=OTHER_FORMATS)


def share_machine(options: WorkerOptions, count: int) -> list[WorkerOptions]:
    import torch  # The base install has none.

    gpus, can = torch.cuda.device_count(), torch.cpu.get_capabilities()
    on_cpu = not gpus or options.device == "cpu"
    if on_cpu and not options.dtype and any(map(can.get, NATIVE_BFLOAT16)):
        options = options.model_copy(update={"dtype": "bfloat16"})
    return share(options, count, torch.get_num_threads(), gpus)


def share(options: WorkerOptions, count: int, cores: int, gpus: int) -> list[WorkerOptions]:
    """Split the cores evenly, and deal out the GPUs in turn unless one device was named."""
    deal = gpus > 0 and options.device in (None, "cuda")
    devices = [f"cuda:{index % gpus}" if deal else options.device for index in range(count)]
    threads = max(1, cores // count)
    return [options.model_copy(update={"device": device, "threads": threads}) for device in devices]
