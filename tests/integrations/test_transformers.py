import functools
import shutil
import signal
import types

import pytest
from transformers import TrainerCallback

from gengap_fast import class_sensitivity, kernelized_similarity, layer_angle_distance
from gengap_fast.integrations.transformers import MonitorCallback
from tests.integrations.trainers import texts, transformers_trainer
from tests.training.runs import assert_same_bits, assert_zetas, read_events, weights_of

pytestmark = pytest.mark.usefixtures("fresh_accelerate")

SETTINGS = {
    "plain": {},
    "accumulating": {"gradient_accumulation_steps": 2, "max_grad_norm": 0.01},
    "bf16": {"bf16": True},
}
FEW = {name: values[:4] for name, values in texts().items()}
PROBES = {
    "s_ker": lambda model: kernelized_similarity(model, FEW),
    "classes": lambda model: class_sensitivity(model, FEW, FEW),
    "dropout": lambda model: model.train()(**FEW).loss,
}


def logged(trainer, name):
    return {entry["step"]: entry[name] for entry in trainer.state.log_history if name in entry}


@pytest.mark.parametrize(
    ("setting", "attach"), [("plain", False), *((setting, True) for setting in SETTINGS)]
)
def test_zeta_is_that_of_the_gradient_stepped_on_and_reaches_tensorboard(tmp_path, setting, attach):
    callback = MonitorCallback()
    options = {"witness": True, "report_to": "tensorboard", **SETTINGS[setting]}
    trainer = transformers_trainer(tmp_path, *([] if attach else [callback]), **options)
    if attach:
        assert callback.attach(trainer) is callback
    trainer.train()
    zetas = trainer.optimizer.optimizer.zetas
    assert_zetas(callback.monitor, zetas)
    expected = pytest.approx(dict(enumerate(zetas, 1)))
    assert read_events(tmp_path)["train/gengap/zeta"] == expected
    assert logged(trainer, "gengap/zeta") == expected
    assert logged(trainer, "gengap/lr") == pytest.approx(logged(trainer, "learning_rate"))


@pytest.mark.slow
@pytest.mark.parametrize("setting", SETTINGS)
def test_training_and_its_logs_are_bit_identical_with_probes(tmp_path, setting):
    callback = MonitorCallback(reference="start", probes=PROBES, probe_every=3)
    finals = []
    for callbacks in ([], [callback]):
        trainer = transformers_trainer(tmp_path, *callbacks, logging_steps=2, **SETTINGS[setting])
        trainer.train()
        finals.append((weights_of(trainer.model), logged(trainer, "loss")))
    assert_same_bits(*finals)
    history = callback.monitor.probe_history
    assert [len(entries) for entries in history.values()] == [2, 2, 2]
    ratios = {step: result.ratio.item() for step, result in history["classes"]}
    assert logged(trainer, "gengap/classes/ratio") == ratios


def test_a_record_joins_the_next_training_log_and_says_its_step(tmp_path):
    callback = MonitorCallback(every=4)
    options = {"logging_steps": 3, "max_steps": 10, "eval_strategy": "steps", "eval_steps": 1}
    trainer = transformers_trainer(tmp_path, callback, **options)
    trainer.train()
    assert logged(trainer, "gengap/step") == {3: 0, 6: 4, 9: 8}
    assert [*logged(trainer, "gengap/zeta").values()] == callback.monitor.history["zeta"].tolist()
    assert not any("eval_loss" in e and "gengap/zeta" in e for e in trainer.state.log_history)


@pytest.mark.parametrize("moved", [False, True])
def test_the_history_survives_a_checkpoint_which_is_also_weights(tmp_path, moved):
    unbroken, resumed = (
        MonitorCallback(reference="start", probes=PROBES, probe_every=[1, 4]) for _ in range(2)
    )
    options = {"save_strategy": "steps", "save_steps": 3}
    trainer = transformers_trainer(first := tmp_path / "first", unbroken, **options)
    trainer.train()
    assert layer_angle_distance(first / "checkpoint-6", trainer.model) == 0
    shutil.rmtree(first / "checkpoint-6")
    checkpoint = shutil.move(first / "checkpoint-3", tmp_path / "copy") if moved else True

    options["restore_callback_states_from_checkpoint"] = moved
    trainer = transformers_trainer(tmp_path / "second" if moved else first, resumed, **options)
    trainer.train(resume_from_checkpoint=checkpoint)
    assert_same_bits(resumed.monitor.history, unbroken.monitor.history)
    assert_same_bits(*(c.monitor.probe_history["s_ker"] for c in (resumed, unbroken)))


def test_resuming_from_a_checkpoint_without_the_callback(tmp_path):
    transformers_trainer(tmp_path, max_steps=4, save_strategy="steps").train()
    callback = MonitorCallback()
    with pytest.warns(UserWarning, match="history begins at step 4"):
        transformers_trainer(tmp_path, callback).train(resume_from_checkpoint=True)
    assert callback.monitor.history["step"].tolist() == [4, 5]


def test_training_again_starts_a_new_history(tmp_path):
    callback = MonitorCallback()
    trainer = transformers_trainer(tmp_path, callback, witness=True, max_steps=2)
    witness = trainer.optimizer
    trainer.train()
    first = callback.monitor
    trainer.train()
    assert_zetas(first, witness.zetas[:2])
    assert_zetas(callback.monitor, witness.zetas[2:])


def test_a_second_callback_is_refused(tmp_path):
    with pytest.raises(ValueError, match="has a MonitorCallback already"):
        MonitorCallback().attach(transformers_trainer(tmp_path, MonitorCallback()))


class Terminate(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 3:
            signal.raise_signal(signal.SIGTERM)


def test_the_history_survives_the_checkpoint_on_sigterm(tmp_path, monkeypatch, request):
    request.addfinalizer(
        functools.partial(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
    )
    # The trainer would wait some seconds before it heeds the signal.
    monkeypatch.setattr("threading.Timer", lambda _, call: types.SimpleNamespace(start=call))
    unbroken, stopped, resumed = (MonitorCallback(reference="start") for _ in range(3))
    transformers_trainer(tmp_path / "unbroken", unbroken).train()
    transformers_trainer(tmp_path, stopped, Terminate(), enable_jit_checkpoint=True).train()
    assert len(stopped.monitor.history["step"]) < 6
    transformers_trainer(tmp_path, resumed).train(resume_from_checkpoint=True)
    assert_same_bits(resumed.monitor.history["step"], unbroken.monitor.history["step"])
    assert_same_bits(*(c.monitor.history["distance"][:4] for c in (resumed, unbroken)))


def test_a_finished_model_is_saved_without_the_state(tmp_path):
    (trainer := transformers_trainer(tmp_path, MonitorCallback(), max_steps=1)).train()
    trainer.save_model(tmp_path / "final")
    assert not list(tmp_path.rglob("gengap*"))
