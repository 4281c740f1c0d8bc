from dataclasses import replace

import pytest
import torch

from coopkit.clip import Images
from coopkit.engine import Classes
from coopkit.engine.model.checkpoint import Checkpoint
from coopkit.trainers.parts import low_rank
from coopkit.trainers.quicktune import QuickTune
from coopkit.utils.errors import ConfigError, ModelError
from support.baselines import textbook_of
from support.oracle import CLASSES, assert_close, assert_matches_textbook, perturbed
from support.runs import weights

FOUR_EPOCHS = {"OPTIM.MAX_EPOCH": 4, "TRAINER.QUICKTUNE.VIEWS": 2, "DATALOADER.TRAIN_X.BATCH_SIZE": 5}


def trained(clip, **options):
    method = perturbed(QuickTune, clip, **options)
    method.mean.normal_(std=0.1)
    return method


def loaded(method, classes, change=lambda state: state):
    saved, other = Checkpoint.of(method, {"TRAINER.NAME": "QuickTune"}, 1), QuickTune(method.clip, classes)
    replace(saved, state_dict=change(saved.state_dict)).load_into(other, "the file")
    return other


@pytest.mark.parametrize("options", [{}, {"start_layer": 0, "rank": 2, "views": 0, "descriptions": 1, "centre": 0.3}])
def test_matches_the_textbook(tiny_clip, tiny_open_clip, options):
    method = trained(tiny_clip, class_rate=0.2, **options)
    assert_matches_textbook(method, textbook_of(tiny_open_clip, method))


def test_it_starts_as_frozen_clip_and_saves_none_of_it(tiny_clip):
    method, images = QuickTune(tiny_clip, CLASSES), Images(tiny_clip, torch.randn(2, 3, 32, 32))
    assert_close(method.image_features(images), images.features, "features")
    assert {name.rpartition(".")[2] for name in method.state_dict()} == {"up", "down", "class_vectors", "mean"}


def test_the_mean_is_that_of_the_plain_training_images(make_trainer):
    trainer = make_trainer("QuickTune", {"TRAINER.QUICKTUNE.CENTRE": 1})
    trainer.run()
    pixels = torch.cat([batch["img"] for batch in trainer.model.loader(trainer.train_items)])
    assert_close(weights(trainer.folder.path)["mean"], Images(trainer.backbone, pixels).features.mean(0), "mean")


def test_each_view_passes_the_lower_layers_once_and_a_full_store_changes_nothing(make_trainer, tmp_path, monkeypatch):
    def passes(name):
        trainer = make_trainer("QuickTune", FOUR_EPOCHS | {"OUTPUT_DIR": tmp_path / name, "TEST.NO_TEST": True})
        counted, below = [], type(trainer.backbone.visual).states
        with monkeypatch.context() as patch:
            patch.setattr(type(trainer.backbone.visual), "states", lambda *a: counted.append(1) or below(*a))
            trainer.run()
        return len(counted)

    assert passes("kept") == 10 * 2
    monkeypatch.setattr(low_rank, "KEPT_BYTES", 0)
    assert passes("full") == 10 * 4
    torch.testing.assert_close(weights(tmp_path / "kept"), weights(tmp_path / "full"), rtol=0, atol=0)


def test_long_epochs_take_smaller_steps(make_trainer):
    trainer = make_trainer(
        "QuickTune", {"DATASET.NUM_SHOTS": 4, "DATALOADER.TRAIN_X.BATCH_SIZE": 1, "OPTIM.MAX_EPOCH": 1}
    )
    trainer.run()
    assert f"lr {trainer.cfg.OPTIM.WARMUP_CONS_LR / 2:.4e}" in (trainer.folder / "log.txt").read_text()


def test_class_vectors_follow_their_names(tiny_clip):
    method = trained(tiny_clip)
    other = loaded(method, Classes(["Cat", "tiger", "tiger shark", "tiger"]))
    assert torch.equal(other.class_vectors, method.class_vectors[[6, 0, 1, 4]])
    torch.testing.assert_close(other.updates.state_dict(), method.updates.state_dict(), rtol=0, atol=0)


def test_an_unseen_class_has_no_vector_and_leaves_the_rest(tiny_clip):
    method = trained(tiny_clip)
    other = loaded(method, Classes(["fox", "dog"]))
    assert not other.class_vectors[0].any()
    assert torch.equal(other.mean, method.mean)
    assert torch.equal(other.class_vectors[1], method.class_vectors[2])
    for name, tensor in method.updates.state_dict().items():
        assert torch.equal(other.updates.state_dict()[name], tensor)


@pytest.mark.parametrize("keep", [None, 3])
def test_missing_class_vectors_are_refused(tiny_clip, keep):
    def damaged(state):
        vectors = state.pop("class_vectors")
        return state | ({"class_vectors": vectors[:keep]} if keep else {})

    with pytest.raises(ModelError, match="class_vectors"):
        loaded(trained(tiny_clip), CLASSES, damaged)


def test_a_start_above_the_last_layer_is_refused(tiny_clip):
    with pytest.raises(ConfigError, match="START_LAYER is 99"):
        QuickTune(tiny_clip, CLASSES, QuickTune.Config(start_layer=99))
