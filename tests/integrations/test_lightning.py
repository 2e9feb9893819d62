import functools
import signal

import lightning
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import (
    EarlyStopping,
    LearningRateFinder,
    ModelCheckpoint,
)
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.plugins import MixedPrecision

from gengap_fast import layer_angle_distance
from gengap_fast.integrations.lightning import MonitorCallback
from tests import zoo
from tests.integrations.trainers import (
    IMAGE,
    LIGHTNING_CHATTER,
    Classifier,
    lightning_trainer,
    loader,
)
from tests.training.runs import (
    Witness,
    all_probes,
    assert_same_bits,
    assert_zetas,
    batch,
    read_events,
    weights_of,
)

pytestmark = LIGHTNING_CHATTER

SETTINGS = {
    "plain": lambda: {},
    "accumulating": lambda: {"accumulate_grad_batches": 3, "gradient_clip_val": 0.01},
    "bf16": lambda: {"precision": "bf16-mixed"},
    "scaled": lambda: {
        "plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 2.0**19)),
        "max_epochs": 3,
    },
}


@pytest.mark.parametrize("setting", SETTINGS)
def test_zeta_is_that_of_the_gradient_stepped_on_and_reaches_tensorboard(tmp_path, setting):
    callback = MonitorCallback()
    options = SETTINGS[setting]()
    trainer = lightning_trainer(tmp_path, callback, logger=TensorBoardLogger(tmp_path), **options)
    trainer.fit(Classifier(), loader())
    zetas = trainer.optimizers[0].zetas
    assert_zetas(callback.monitor, zetas)
    assert callback.monitor.layer_names[0] == "net.0.weight"
    events = read_events(tmp_path)
    assert list(events["gengap/zeta"].values()) == pytest.approx(zetas)
    if setting == "scaled":
        assert events["gengap/zeta"].keys() < events["loss"].keys()
    else:
        assert events["gengap/zeta"].keys() == events["loss"].keys()


@pytest.mark.parametrize("setting", SETTINGS)
def test_training_is_bit_identical_with_probes(tmp_path, setting):
    callback = MonitorCallback(probes=all_probes(batch(1, IMAGE)), probe_every=2, reference="start")
    finals = []
    for callbacks in ([], [callback]):
        model = Classifier(optimizer=functools.partial(torch.optim.AdamW, lr=0.01))
        lightning_trainer(tmp_path, *callbacks, **SETTINGS[setting]()).fit(model, loader())
        finals.append(weights_of(model))
    assert_same_bits(*finals)
    assert all(len(entries) >= 2 for entries in callback.monitor.probe_history.values())


def test_each_value_is_logged_at_the_step_that_it_belongs_to(tmp_path):
    callback = MonitorCallback(every=3, probes={"p": lambda m: m.global_step}, probe_every=[1, 2])
    logger = TensorBoardLogger(tmp_path)
    trainer = lightning_trainer(tmp_path, callback, logger=logger, log_every_n_steps=5)
    trainer.fit(Classifier(), loader())
    callback.monitor.probe()
    events, zetas = read_events(tmp_path), trainer.optimizers[0].zetas
    assert events["gengap/zeta"] == pytest.approx({3: zetas[3], 6: zetas[6]})
    assert events["gengap/p"] == {1: 1, 2: 2, 8: 8}


def test_early_stopping_can_follow_zeta(tmp_path):
    stop = EarlyStopping("gengap/zeta", stopping_threshold=1e9)
    trainer = lightning_trainer(tmp_path, MonitorCallback(), stop, log_every_n_steps=50)
    trainer.fit(Classifier(), loader())
    assert trainer.global_step == 4
    assert trainer.callback_metrics["gengap/zeta"].item() == pytest.approx(
        trainer.optimizers[0].zetas[-1]
    )


def test_a_checkpoint_between_logs_is_scored_by_its_own_step(tmp_path):
    saver = ModelCheckpoint(tmp_path, monitor="gengap/zeta", every_n_train_steps=3, save_top_k=9)
    trainer = lightning_trainer(tmp_path, MonitorCallback(), saver, log_every_n_steps=2)
    trainer.fit(Classifier(), loader())
    scores = [score.item() for score in saver.best_k_models.values()]
    assert scores == pytest.approx(trainer.optimizers[0].zetas[2::3])


class TwoOptimizers(Classifier):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, data, index):
        self.manual_backward(F.cross_entropy(self(data[0]), data[1]))
        for optimizer in self.optimizers():
            optimizer.step()

    def configure_optimizers(self):
        return [Witness(self.net[:4].parameters()), Witness(self.net[4:].parameters())]


def test_manual_optimization_with_two_optimizers(tmp_path):
    callback = MonitorCallback()
    trainer = lightning_trainer(tmp_path, callback, logger=TensorBoardLogger(tmp_path))
    trainer.fit(TwoOptimizers(), loader())
    first, second = (optimizer.zetas for optimizer in trainer.optimizers)
    assert_zetas(callback.monitor, [z for pair in zip(first, second, strict=True) for z in pair])
    events = read_events(tmp_path)
    assert events["gengap/zeta_1"] == pytest.approx(dict(enumerate(second)))
    totals = map(sum, zip(first, second, strict=True))
    assert events["gengap/zeta"] == pytest.approx(dict(enumerate(totals)))


def test_an_optimizer_that_is_replaced_in_mid_run(tmp_path):
    class Restarting(Classifier):
        def on_train_epoch_start(self):
            self.trainer.strategy.setup_optimizers(self.trainer)
            witnesses.append(self.trainer.optimizers[0])

    callback, witnesses = MonitorCallback(), []
    lightning_trainer(tmp_path, callback).fit(Restarting(), loader())
    assert_zetas(callback.monitor, witnesses[0].zetas + witnesses[1].zetas)


def test_the_trial_steps_of_a_rate_finder_are_taken_back(tmp_path):
    class EachEpoch(LearningRateFinder):
        def on_fit_start(self, *_):
            pass

        def on_train_epoch_start(self, trainer, pl_module):
            if trainer.current_epoch == 1:
                self.lr_find(trainer, pl_module)

    callback, model = MonitorCallback(), Classifier()
    model.lr = 0.1
    finder = EachEpoch(num_training_steps=20, max_lr=0.1, update_attr=False)
    trainer = lightning_trainer(tmp_path, callback, finder, max_epochs=3)
    trainer.fit(model, loader())
    assert callback.monitor.history["step"].tolist() == list(range(trainer.global_step))


def test_a_run_that_has_unfrozen_layers_resumes(tmp_path):
    def head_only(parameters):
        return Witness(list(parameters)[2:])

    class Unfreezing(Classifier):
        def on_train_epoch_end(self):
            self.trainer.optimizers[0].add_param_group({"params": self.net[0].parameters()})

    def both_groups(parameters):
        parameters = list(parameters)
        return Witness([{"params": parameters[2:]}, {"params": parameters[:2]}])

    trainer = lightning_trainer(tmp_path, MonitorCallback(), max_epochs=1)
    trainer.fit(Unfreezing(optimizer=head_only), loader())
    callback, path = MonitorCallback(), trainer.checkpoint_callback.best_model_path
    trainer = lightning_trainer(tmp_path / "again", callback)
    with pytest.warns(UserWarning, match=r"still leaves them out: 'net.0.weight'"):
        trainer.fit(Classifier(optimizer=both_groups), loader(), ckpt_path=path)
    assert callback.monitor.history["grad_norm"].shape == (8, 2)


def test_averaged_weights_in_a_checkpoint_get_a_warning(tmp_path):
    averaging = pytest.importorskip(
        "lightning.pytorch.callbacks.weight_averaging", reason="new in 2.6"
    )
    trainer = lightning_trainer(
        tmp_path, averaging.WeightAveraging(), MonitorCallback(reference="start")
    )
    trainer.fit(model := Classifier(zoo.mlp), loader((6,)))
    with pytest.warns(UserWarning, match="also has 'current_model_state'"):
        assert layer_angle_distance(trainer.checkpoint_callback.best_model_path, model) == 0


def with_probes():
    probes = all_probes(batch(1))
    del probes["careless"]
    return MonitorCallback(reference="start", probes=probes, probe_every=3)


def test_the_history_survives_a_checkpoint_which_is_also_weights(tmp_path):
    unbroken, resumed, model = with_probes(), with_probes(), Classifier(zoo.mlp)
    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    lightning_trainer(tmp_path, unbroken, saver).fit(model, loader((6,)))
    trainer = lightning_trainer(tmp_path, resumed)
    # Lightning 2.5 has no weights_only=.
    assert torch.load(tmp_path / "epoch=0.ckpt", weights_only=True)["callbacks"]
    trainer.fit(Classifier(zoo.mlp), loader((6,)), ckpt_path=tmp_path / "epoch=0.ckpt")
    assert_same_bits(resumed.monitor.history, unbroken.monitor.history)
    assert_same_bits(*(c.monitor.probe_history["s_ker"] for c in (resumed, unbroken)))
    for weights in (model, model.net):
        assert layer_angle_distance(tmp_path / "epoch=1.ckpt", weights) == 0


def test_a_second_fit_goes_on_and_a_new_trainer_starts_afresh(tmp_path):
    callback, model = with_probes(), Classifier(zoo.mlp)
    trainer = lightning_trainer(tmp_path, callback, max_epochs=1)
    trainer.fit(model, loader((6,)))
    trainer.test(model, loader((6,)), ckpt_path="best", verbose=False)
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model, loader((6,)))
    twice = callback.monitor.history
    lightning_trainer(tmp_path, callback).fit(Classifier(zoo.mlp), loader((6,)))
    assert twice["step"].tolist() == list(range(8))
    assert_same_bits(callback.monitor.history, twice)


def test_resuming_from_a_checkpoint_without_the_callback(tmp_path):
    trainer = lightning_trainer(tmp_path, max_epochs=1)
    trainer.fit(Classifier(), loader())
    callback, path = MonitorCallback(reference="start"), trainer.checkpoint_callback.best_model_path
    lightning_trainer(tmp_path / "another run", callback).fit(Classifier(), loader())
    with pytest.warns(UserWarning, match='begins at step 4, and "start" is the weights as they'):
        lightning_trainer(tmp_path, callback).fit(Classifier(), loader(), ckpt_path=path)
    assert callback.monitor.history["step"].tolist() == [4, 5, 6, 7]


def test_a_logger_that_refuses_our_values_does_not_stop_training(tmp_path):
    class Picky(CSVLogger):
        def log_metrics(self, metrics, step=None):
            if any("/" in name for name in metrics):
                raise ValueError("no slashes")

    callback = MonitorCallback(probes={"p": lambda model: 1})
    with pytest.warns(UserWarning, match="logger failed at step .* no slashes"):
        lightning_trainer(tmp_path, callback, logger=Picky(tmp_path)).fit(Classifier(), loader())
    assert len(callback.monitor.history["step"]) == 8


def test_a_misspelt_option_fails_at_once():
    with pytest.raises(TypeError, match=r"options of Monitor.*'evry'"):
        MonitorCallback(evry=2)


def test_the_history_survives_the_checkpoint_on_sigterm(tmp_path):
    class Terminate(lightning.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 4:
                signal.raise_signal(signal.SIGTERM)

    unbroken, stopped, resumed = (MonitorCallback(reference="start") for _ in range(3))
    options = {"enable_checkpointing": False}
    lightning_trainer(tmp_path, unbroken, **options).fit(Classifier(zoo.mlp), loader((6,)))
    saver = lightning.pytorch.callbacks.OnExceptionCheckpoint(tmp_path, "last")
    with pytest.raises(SystemExit):
        lightning_trainer(tmp_path, stopped, Terminate(), saver).fit(
            Classifier(zoo.mlp), loader((6,))
        )
    trainer = lightning_trainer(tmp_path, resumed, **options)
    trainer.fit(Classifier(zoo.mlp), loader((6,)), ckpt_path=tmp_path / "last.ckpt")
    assert len(stopped.monitor.history["step"]) == 4
    assert_same_bits(resumed.monitor.history, unbroken.monitor.history)
