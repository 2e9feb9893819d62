"""Models whose sizes no number of ranks divides, and the calls that are made on them."""

import functools

import torch
from torch import nn

import gengap_fast as gf
from tests import zoo


def _trained(model, loss):
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.01)
    # A rank has one thread, and must come to the same bits.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    for _ in range(10):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
    torch.set_num_threads(threads)
    return model.eval()


def resnet():
    from torchvision.models.resnet import BasicBlock

    torch.manual_seed(0)
    blocks = BasicBlock(5, 5), BasicBlock(5, 7, 2, nn.Conv2d(5, 7, 1, 2))
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(7, 3)
    model = nn.Sequential(nn.Conv2d(2, 5, 3), *blocks, *head).double()
    (x, y), test = (zoo.labelled(count, 2, 7, 7) for count in (23, 7))
    _trained(model, lambda: nn.functional.cross_entropy(model(x.double()), y))
    return model, blocks, (x, y), test


def llama(has_lora=False):
    """With a tied head and texts of many lengths. Under LoRA, with checkpointing too."""
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 37, "hidden_size": 20, "intermediate_size": 29, "num_hidden_layers": 2}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=True))
    blocks, ids = model.model.layers, torch.randint(3, 37, (18, 9))
    if has_lora:
        model = get_peft_model(model, LoraConfig(r=2, target_modules="all-linear"))
    _trained(model, lambda: model(input_ids=ids, labels=ids).loss)
    if has_lora:
        model.gradient_checkpointing_enable()
    rows = [{"input_ids": own[k % 6 :], "labels": own[k % 6 :]} for k, own in enumerate(ids)]
    return model, blocks, rows[:13], rows[13:]


MODELS = {"resnet": resnet, "llama": llama, "lora": functools.partial(llama, True)}


def _on_train(function, pick=lambda found: found, **own):
    return lambda model, train, _, **options: pick(function(model, train, **own, **options))


def _on_both(function, pick=lambda found: found, **own):
    return lambda *problem, **options: pick(function(*problem, **own, **options))


def _fitted(**own):
    def call(model, train, test, **options):
        curvature = gf.fit_curvature(model, train, **own, **options)
        return gf.influence_scores(model, train, test, curvature=curvature, **options)

    return call


CALLS = {
    "gram": _on_both(gf.gradient_gram, batch_size=3),
    "noise": _on_train(gf.gradient_noise, lambda found: found.layer_noise),
    "scores": _on_both(gf.influence_scores, batch_size=4),
    "top": _on_both(gf.top_influences, lambda found: found.scores, k=3, normalize=True),
    "mean": _on_both(gf.mean_influence, curvature="kfac"),
    "self": _on_train(gf.self_influence, max_memory="3MB"),
}
OF_TEXTS = {"tokens": _on_both(gf.token_influence)}
OF_CLASSIFIERS = {
    "limited rank": _fitted(rank=3, fisher="exact"),
    "landmarks": _fitted(kind="kernel", rank=9),
    "sensitivity": _on_both(gf.class_sensitivity, lambda found: found.matrix),
    "stiffness": _on_train(gf.class_stiffness, lambda found: found.matrix),
    "relative": _on_both(gf.relative_similarity),
    "sharpness": _on_train(gf.sharpness, lambda found: found.eigenvalues, params="5.weight"),
}


def calls_of(name):
    return CALLS | (OF_CLASSIFIERS if name == "resnet" else OF_TEXTS)


def asked(index, train, test, **options):
    top = index.top(test, 2, train=train, **options)
    return torch.cat([index.scores(test, **options).flatten(), top.scores.flatten()])
