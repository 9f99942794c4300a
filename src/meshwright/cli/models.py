"""What MODEL on the command line stands for: a model on the meta device, and a batch for it."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import re
import runpy
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from meshwright.errors import BatchError, MissingFileError, ModelError
from meshwright.planner.documents import Document
from meshwright.runtime.forecast import MOST_PARAMETERS, require_few_parameters

_SAMPLES, _LENGTH = 8, 1024  # where nothing says otherwise
# The task that a configuration is trained for, where it names no class of its own.
_TASKS = "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "CAUSAL_LM", "IMAGE_CLASSIFICATION"


class Job(NamedTuple):
    module: nn.Module
    batch: Any
    loss: Any = None
    optimizer: torch.optim.Optimizer | None = None


def load(model: str, samples: int | None, length: int | None) -> Job:
    """`samples` and `length` are those of the global batch."""
    file, _, function = model.rpartition(":")
    with torch.device("meta"), _counting_parameters():
        if model.endswith(".py"):
            raise ModelError(f"{model} names no function.\nWrite it as {model}:function.")
        if file.endswith(".py"):
            job = _from_function(Path(file), function, samples, length)
        else:
            module = _from_configuration(model)
            job = Job(module, _example(module, samples, length))
    trained = [parameter for parameter in job.module.parameters() if parameter.requires_grad]
    if not trained:
        raise ModelError(f"{model} has no parameter to train.\nUnfreeze some.")
    return job._replace(optimizer=job.optimizer or torch.optim.AdamW(trained))


@contextlib.contextmanager
def _counting_parameters() -> Iterator[None]:
    """A model past the limit is refused while it is built. Some are registered more than once."""
    count = itertools.count()

    def note(*_: Any) -> None:
        require_few_parameters(next(count) * MOST_PARAMETERS // (MOST_PARAMETERS + 1000))

    with nn.modules.module.register_module_parameter_registration_hook(note):
        yield


def _from_function(path: Path, name: str, samples: int | None, length: int | None) -> Job:
    if not path.is_file():
        raise MissingFileError(f"There is no file {path}.")
    sys.path.insert(0, str(path.resolve().parent))  # as `python file.py` has it
    names = runpy.run_path(str(path), run_name=path.stem)
    if not callable(function := names.get(name)):
        own = [
            n for n, v in names.items() if callable(v) and getattr(v, "__module__", "") == path.stem
        ]
        raise ModelError(f"{path} has no function {name!r}.\nIt has {', '.join(own) or 'none'}.")
    accepted = inspect.signature(function).parameters
    flags = {"batch": samples, "seq": length}
    given = {flag: value for flag, value in flags.items() if value and flag in accepted}
    try:
        inspect.signature(function).bind(**given)
    except TypeError as error:
        raise ModelError(
            f"{name} cannot be called: {error}.\nIts arguments batch and seq come from --batch and "
            "--seq; others need defaults."
        ) from None
    result = function(**given)
    if isinstance(result, nn.Module) and hasattr(result, "main_input_name"):
        return Job(result.train(), _example(result, samples, length))
    if isinstance(result, Mapping) and {"module", "batch"} <= set(result) <= set(Job._fields):
        result = tuple(Job(**result))
    if not (
        isinstance(result, tuple | list)
        and 2 <= len(result) <= 4
        and isinstance(result[0], nn.Module)
    ):
        raise ModelError(
            f"{name} returned a {type(result).__name__}.\nReturn (module, batch), (module, batch, "
            "loss) or (module, batch, loss, optimizer), or else a model of transformers."
        )
    for flag in (flag for flag, value in flags.items() if value and flag not in given):
        raise BatchError(
            f"--{flag} would have no effect: {name} makes its own batch.\n"
            f"Give {name} an argument {flag}, or leave the flag out."
        )
    return Job(*result)


def _from_configuration(model: str) -> nn.Module:
    try:
        import transformers
    except ImportError:
        raise ModelError(
            f"To plan {model}, transformers is needed.\nInstall meshwright's extra: hf."
        ) from None
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    document = Document(_configuration_file(model), ModelError, ".json")
    kind = document.table.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        document.refuse(
            f"model_type is {kind!r:.80}",
            "Expected one that transformers knows, such as 'llama'. For a model with code of its "
            "own, give file.py:function.",
        )
    for name, value in document.table.items():
        if re.search("layers?$", name) and isinstance(value, int):
            require_few_parameters(value)
    try:
        config = transformers.CONFIG_MAPPING[kind].from_dict(document.table)
        config.use_cache = False
        module: nn.Module = _class_for(config)(config)
        # As `from_pretrained` would load it.
        return module.to(config.dtype if isinstance(config.dtype, torch.dtype) else None).train()
    except ModelError:
        raise
    except Exception as error:
        document.refuse(f"no model can be built from it: {' '.join(str(error).split())[:400]}")


def _configuration_file(model: str) -> Path:
    path = Path(model).expanduser()
    if path.exists() or path.suffix.lower() == ".json":
        return path / "config.json" if path.is_dir() else path
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(model, "config.json"))
    except Exception as error:
        reason = next(iter(str(error).splitlines()), type(error).__name__)
        raise MissingFileError(
            f"{model} is no file here, and the hub gave no config.json for it: {reason}\n"
            "Give a name on the hub, a config.json, or file.py:function."
        ) from None


def _class_for(config: Any) -> Any:
    import transformers

    named = (getattr(transformers, name, None) for name in config.architectures or ())
    tasks = (getattr(transformers, f"MODEL_FOR_{task}_MAPPING") for task in _TASKS)
    usual = (mapping[type(config)] for mapping in tasks if type(config) in mapping)
    for kind in itertools.chain(named, usual):
        if isinstance(kind, type) and "labels" in inspect.signature(kind.forward).parameters:  # type: ignore[attr-defined]
            return kind
    raise ModelError(
        f"transformers has no class that gives a loss for {config.model_type}.\n"
        "Give file.py:function, which returns the model, a batch and a loss."
    )


def _example(module: Any, samples: int | None, length: int | None) -> dict[str, torch.Tensor]:
    """A batch for a model of transformers, by the input that it names and the task of its class."""
    config, name, samples = module.config, module.main_input_name, samples or _SAMPLES
    if name == "input_ids":
        length = length or min(getattr(config, "max_position_embeddings", None) or _LENGTH, _LENGTH)
        inputs = torch.zeros(samples, length, dtype=torch.long)
    elif name == "pixel_values" and "ImageClassification" in type(module).__name__:
        side = getattr(config, "image_size", 224)
        sides = side if isinstance(side, list | tuple) else (side, side)
        inputs = torch.zeros(
            samples, getattr(config, "num_channels", 3), *sides, dtype=module.dtype
        )
    else:
        raise BatchError(
            f"No batch can be made up for {type(module).__name__}, which takes {name}.\n"
            "Give file.py:function, which returns the model and a batch."
        )
    is_per_sample = re.search("(Sequence|Image)Classification", type(module).__name__)
    labels = torch.zeros(inputs.shape[: 1 if is_per_sample else 2], dtype=torch.long)
    return {name: inputs, "labels": labels}
