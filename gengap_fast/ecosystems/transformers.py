"""How transformers' `Trainer` names a batch's columns, and runs a model on them."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
import torch.utils.checkpoint
from jinja2 import TemplateError
from torch import Tensor, nn

from gengap_fast.common.messages import Refusal

# The columns that may hold the targets, as its collators read them.
LABEL_KEYS = ("labels", "label", "label_ids")
# Its packing collator adds these for flash attention and Mamba. Other layers read position_ids.
_PACKING_KEYS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
_DECODER_KEYS = ("labels", "decoder_input_ids", "decoder_inputs_embeds")


def is_one_text(inputs: Any) -> bool:
    """Whether `inputs` are a tokenizer's output for one text, which has no axis of examples."""
    return is_tokenized(inputs) and getattr(inputs["input_ids"], "ndim", None) == 1


def is_tokenized(inputs: Any) -> bool:
    return isinstance(inputs, dict) and "input_ids" in inputs


def with_positions_by_row(inputs: Any, count: int) -> Any:
    """`inputs`, with `position_ids` expanded if one row of them serves all `count` examples."""
    positions = inputs.get("position_ids") if isinstance(inputs, dict) else None
    if not isinstance(positions, Tensor) or positions.shape[:-1] != (1,):
        return inputs
    return {**inputs, "position_ids": positions.expand(count, -1)}


def optional_keys(keys: Collection[str]) -> set[str]:
    """Those of a batch's columns that a model may ignore with no harm."""
    # Tokenizers give token_type_ids also to models that have no segments, such as DistilBERT.
    return {*LABEL_KEYS, "token_type_ids", *(_PACKING_KEYS if "position_ids" in keys else ())}


def is_model(model: nn.Module) -> bool:
    """Whether `model` is one of transformers, or peft's wrapper of one."""
    inner = model.get_base_model() if hasattr(type(model), "get_base_model") else model  # type: ignore[operator]
    return isinstance(inner, _loaded("modeling_utils", "PreTrainedModel"))


def pad_token(model: nn.Module) -> int:
    """The token by which a classifier finds the end of its text, or 0 if there is none."""
    configs = (getattr(module, "config", None) for module in model.modules())
    tokens = (getattr(config, "pad_token_id", None) for config in configs)
    return next((token for token in tokens if isinstance(token, int) and token >= 0), 0)


def turn_cache_off(stack: contextlib.ExitStack, modules: Iterable[nn.Module]) -> None:
    """Until `stack` ends. With a cache of keys and values, packed texts see each other."""
    kind = _loaded("modeling_utils", "PreTrainedModel")
    configs: list[Any] = [module.config for module in modules if isinstance(module, kind)]
    for config in (config for config in configs if getattr(config, "use_cache", False)):
        stack.callback(setattr, config, "use_cache", True)
        config.use_cache = False


def seq2seq_models(model: nn.Module) -> list[nn.Module]:
    """The encoder-decoders in `model` whose decoder is trained on the shifted labels."""
    if not (kind := _loaded("modeling_utils", "PreTrainedModel")):
        return []
    found: list[Any] = [module for module in model.modules() if isinstance(module, kind)]
    return [m for m in found if getattr(m.config, "is_encoder_decoder", False) and m.can_generate()]


def feed_decoder(stack: contextlib.ExitStack, model: nn.Module, labels: Tensor | None) -> None:
    """Until `stack` ends, a call with no decoder input reads `labels`, and returns no loss.

    BART would read the source in their place. A hook cannot do this, as peft calls `forward`.
    None stands for labels that may be meant for the decoder, and makes such a call raise.
    """
    forward = model.forward

    @functools.wraps(forward)
    def fed(*args: Any, **kwargs: Any) -> Any:
        given = kwargs | dict(zip(inspect.signature(forward).parameters, args, strict=False))
        if any(given.get(key) is not None for key in _DECODER_KEYS):
            return forward(*args, **kwargs)
        if labels is None:
            raise Refusal(
                f"{type(model).__name__} is called with nothing for its decoder to read, and it is "
                "not clear which targets that should be. Add decoder_input_ids to the inputs, as "
                "DataCollatorForSeq2Seq(tokenizer, model) does, and pass them on to it."
            )
        result = forward(*args, **{**kwargs, "labels": labels})
        if not isinstance(result, Mapping):
            return result[1:]
        return type(result)(**{key: value for key, value in result.items() if key != "loss"})

    _replace_forward(stack, model, fed)


def keep_checkpointing(stack: contextlib.ExitStack, modules: list[nn.Module]) -> None:
    """Keeps activation checkpointing on until `stack` ends. In eval mode, layers would skip it."""
    kind = _loaded("modeling_layers", "GradientCheckpointingLayer")
    layers: list[Any] = [module for module in modules if isinstance(module, kind)]
    for layer in (layer for layer in layers if layer.gradient_checkpointing and not layer.training):
        checkpoint = layer._gradient_checkpointing_func
        is_torchs = getattr(checkpoint, "func", checkpoint) is torch.utils.checkpoint.checkpoint
        if is_torchs or "use_reentrant" in getattr(checkpoint, "keywords", ()):
            # The reentrant kind hides parameters from autograd.grad.
            checkpoint = functools.partial(checkpoint, use_reentrant=False)
        _replace_forward(stack, layer, functools.partial(_checkpointed, checkpoint, layer.forward))


def turn_checkpointing_off(model: nn.Module) -> None:
    for module in model.modules():
        if vars(module).get("gradient_checkpointing") is True:
            vars(module)["gradient_checkpointing"] = False


def is_schedule(scheduler: Any) -> bool:
    """Whether one of its `get_..._schedule` functions made `scheduler`, to count batches."""
    rules = (getattr(rule, "func", rule) for rule in getattr(scheduler, "lr_lambdas", ()))
    return any(getattr(rule, "__module__", None) == "transformers.optimization" for rule in rules)


def chat_test(tokenizer: Any) -> Callable[[str], bool]:
    """A test of whether a text came from the chat template, which writes its own special tokens."""
    openings = [getattr(tokenizer, "bos_token", None)]
    mark = "\ue000"
    for roles in (["user"], ["system", "user"]) if getattr(tokenizer, "chat_template", 0) else ():
        # Some templates take no system message.
        with contextlib.suppress(TemplateError):
            chat = [{"role": role, "content": mark} for role in roles]
            openings.append(tokenizer.apply_chat_template(chat, tokenize=False).partition(mark)[0])
    known = tuple(opening for opening in openings if opening and opening.strip())
    return lambda text: text.startswith(known)


def _loaded(module: str, name: str) -> Any:
    """A class of transformers for `isinstance`, or no class if nothing has imported it."""
    return getattr(sys.modules.get(f"transformers.{module}"), name, ())


def _checkpointed(
    checkpoint: Callable[..., Any], forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    # A layer that runs again would write its keys and values to a cache twice.
    has_cache = any(hasattr(value, "get_seq_length") for value in (*args, *kwargs.values()))
    if has_cache or not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(functools.partial(forward, **kwargs), *args)


def _replace_forward(stack: contextlib.ExitStack, module: nn.Module, forward: Any) -> None:
    if "forward" in (own := vars(module)):
        stack.callback(own.update, forward=own["forward"])
    stack.callback(own.pop, "forward")
    own["forward"] = forward
