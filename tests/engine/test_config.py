import threading

import pytest
import torch
from PIL import Image

from coopkit.configs import CONFIG_DIR
from coopkit.engine import device, setup_cfg
from coopkit.engine.loop.optim import build_optimizer, learning_rate
from coopkit.engine.loop.training import Updater
from coopkit.engine.model.loading import Loader
from coopkit.utils.config import dump, flatten
from coopkit.utils.errors import CoopkitError


def cfg_of(trainer="GPE", settings=None, **files):
    return setup_cfg({"TRAINER.NAME": trainer} | (settings or {}), **files)


@pytest.mark.parametrize(
    ("trainer", "recipe", "dataset", "rate", "epochs"),
    [
        ("DZGCoOp", "base2new", "EuroSAT", 0.0025, 20),
        ("GPE", "base2new", "EuroSAT", 0.01, 30),
        ("GPE", "base2new", "ImageNet", 0.01, 15),
        ("GPE", "fewshot", "ImageNet", 0.01, 15),
        ("GPE", "transfer", "EuroSAT", 0.01, 15),
    ],
)
def test_recipes_are_the_papers(trainer, recipe, dataset, rate, epochs):
    cfg = cfg_of(trainer, {"DATASET.NAME": dataset}, recipe=recipe)
    assert ("sgd", rate, epochs, 1) == (cfg.OPTIM.NAME, cfg.OPTIM.LR, cfg.OPTIM.MAX_EPOCH, cfg.OPTIM.WARMUP_EPOCH)
    assert (cfg.DATALOADER.TRAIN_X.BATCH_SIZE, cfg.MODEL.BACKBONE.NAME) == (4, "ViT-B/16")


@pytest.mark.parametrize("dataset", ["EuroSAT", "ImageNet"])
@pytest.mark.parametrize(
    ("trainer", "key", "tuned", "plain"),
    [("DZGCoOp", "STRONG_WEIGHT", 200, 25), ("GPE", "ENSEMBLE", "probabilities", "logits")],
)
def test_only_base_to_new_trades_base_accuracy_for_new(trainer, key, tuned, plain, dataset):
    given = {"DATASET.NAME": dataset}
    cfgs = [cfg_of(trainer, given, recipe=recipe) for recipe in ("base2new", "fewshot", "transfer")]
    cfgs.append(cfg_of(trainer, given, config_file=CONFIG_DIR / "fit" / f"{trainer}.yaml"))
    assert [cfg.TRAINER[trainer.upper()][key] for cfg in cfgs] == [tuned, plain, plain, plain]


@pytest.mark.parametrize(("trainer", "epochs"), [("DZGCoOp", 5), ("GPE", 9)])
def test_the_quick_recipe_is_base_to_new_with_another_schedule(trainer, epochs):
    paper, quick = (flatten(cfg_of(trainer, {}, recipe=recipe)) for recipe in ("base2new", "quick"))
    changed = {key for key in paper if paper[key] != quick[key] and not key.startswith("OPTIM.")}
    assert changed - {"TRAINER.DZGCOOP.EWA_WINDOW", "TRAINER.GPE.COV_WEIGHT"} == {"DATALOADER.TRAIN_X.BATCH_SIZE"}
    assert (quick["OPTIM.NAME"], quick["OPTIM.MAX_EPOCH"], quick["OPTIM.WARMUP_EPOCH"]) == ("adam", epochs, 0)


@pytest.mark.parametrize("start", [b"", b"\xef\xbb\xbf"])
@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
def test_files_hold_python_literals_and_later_sources_win(tmp_path, start, line_end):
    data, method = tmp_path / "data.yaml", tmp_path / "method.yaml"
    data.write_text('DATASET:\n  NAME: "EuroSAT"\n  NUM_SHOTS: 2\nSEED: 5\n')
    text = b"INPUT:\n  SIZE: (224, 224)\nOPTIM:\n  WARMUP_CONS_LR: 1e-6\n  LR: 1\nDATASET:\n  NUM_SHOTS: 4\nSEED: 6\n"
    method.write_bytes(start + text.replace(b"\n", line_end))
    overrides = {"SEED": "0", "OUTPUT_DIR": "16", "TRAINER.GPE.SPECIAL_TOKEN": "false", "TRAINER.GPE.COV_WEIGHT": "8"}
    cfg = cfg_of("GPE", overrides, config_file=method, dataset_config_file=data)
    assert (cfg.INPUT.SIZE, cfg.OPTIM.WARMUP_CONS_LR, cfg.OPTIM.LR) == ((224, 224), 1e-6, 1.0)
    assert (cfg.DATASET.NAME, cfg.DATASET.NUM_SHOTS, cfg.SEED, cfg.OUTPUT_DIR) == ("EuroSAT", 4, 0, "16")
    assert (cfg.TRAINER.GPE.SPECIAL_TOKEN, cfg.TRAINER.GPE.COV_WEIGHT) == (False, 8.0)


def test_a_dumped_config_reads_back_the_same(tmp_path):
    cfg = cfg_of(
        "DZGCoOp", {"TRAINER.DZGCOOP.EWA_MU": "2.5", "TRAINER.DZGCOOP.CTX_INIT": "1e-5", "OUTPUT_DIR": "é: no"}
    )
    (tmp_path / "config.yaml").write_text(dump(cfg), "utf-8")
    assert flatten(setup_cfg({}, config_file=tmp_path / "config.yaml")) == flatten(cfg)


def test_preprocessing_comes_with_the_weights_unless_it_is_set(tiny_clip, monkeypatch):
    image = Image.effect_noise((50, 50), 80).convert("RGB")

    def pixels(settings=None):
        return Loader(cfg_of("GPE", settings), tiny_clip, train=False).transform(image)

    bicubic, other = pixels(), pixels({"INPUT.INTERPOLATION": "bilinear", "INPUT.PIXEL_MEAN": (0.5, 0.5, 0.5)})
    monkeypatch.setattr(tiny_clip, "interpolation", "bilinear")
    monkeypatch.setattr(tiny_clip, "mean", (0.5, 0.5, 0.5))
    assert torch.equal(pixels(), other) and not torch.equal(other, bicubic)


def test_only_the_chosen_trainers_keys_exist():
    assert set(cfg_of("GPE").TRAINER) == {"NAME", "GPE"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"OPTIM.MAX_EPOCH": "2.5"}, "OPTIM.MAX_EPOCH takes a whole number"),
        ({"OPTIM.MAX_EPOCH": "0"}, "at least 1"),
        ({"OPTIM.LR": "fast"}, "OPTIM.LR takes a number"),
        ({"PRECISION": "bf61"}, "Did you mean 'bf16'"),
        ({"TRAINER.GPE.MODALITY": "txt"}, "Did you mean 'text'"),
        ({"TRAINER.GPE.K": "0"}, "TRAINER.GPE.K is 0"),
        ({"TRAINER.GPE.K": "None"}, "TRAINER.GPE.K takes a whole number"),
        ({"TRAINER.GPE.COV_WEIGHT": "None"}, "TRAINER.GPE.COV_WEIGHT takes a number"),
        ({"TRAINER.DZGCOOP.EWA": "last"}, "Unknown config key"),
        ({"EVAL_ONLY": True}, "Pass --model-dir"),
        ({"LOAD_EPOCH": 3}, "go with --eval-only"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(CoopkitError, match=message):
        cfg_of("GPE", settings)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: [", "not valid YAML"),
        ("- a", "KEY: value"),
        ("_BASE_: bad.yaml", "itself"),
        ("SEED: !!python/name:len", "not valid YAML"),
    ],
)
def test_bad_config_files_are_named(tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(CoopkitError, match=f"bad.yaml.*{message}"):
        cfg_of(config_file=tmp_path / "bad.yaml")


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({"LR": 0.0035}, [1e-5, 3.5e-3, 3.1658e-3, 2.2908e-3, 1.2092e-3]),
        ({"WARMUP_RECOUNT": False}, [1e-5, 1, 0.72361, 0.38197, 0.10557]),
        ({"WARMUP_TYPE": "linear", "WARMUP_EPOCH": 2, "LR_SCHEDULER": "single_step"}, [1e-5, 0.5, 1, 1, 1]),
        ({"WARMUP_EPOCH": -1, "LR_SCHEDULER": "single_step", "STEPSIZE": (2,)}, [1, 1, 0.1, 0.1, 0.01]),
        ({"LR_SCHEDULER": "multi_step", "STEPSIZE": (1, 3)}, [1e-5, 1, 0.1, 0.1, 0.01]),
    ],
)
def test_schedules_are_dassls(settings, rates):
    optim = cfg_of(
        "GPE", {f"OPTIM.{key}": value for key, value in ({"LR": 1, "MAX_EPOCH": 5} | settings).items()}
    ).OPTIM
    assert [learning_rate(optim, epoch) for epoch in range(5)] == pytest.approx(rates, rel=1e-4)


@pytest.mark.parametrize("name", ["sgd", "adam", "amsgrad", "adamw", "radam", "rmsprop"])
def test_every_optimiser_descends(name):
    parameter = torch.nn.Parameter(torch.ones(1))
    optimizer = build_optimizer([parameter], cfg_of("GPE", {"OPTIM.NAME": name}).OPTIM)
    parameter.square().backward()
    optimizer.step()
    assert parameter < 1
    assert optimizer.defaults["weight_decay"] == 5e-4


@pytest.mark.parametrize(("native", "expected"), [(True, "bf16"), (False, "fp32")])
def test_auto_is_bf16_only_where_the_processor_has_it(monkeypatch, native, expected):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    assert device.pick_precision("auto", torch.device("cpu")) == expected
    assert device.pick_precision("auto", torch.device("mps")) == "fp32"


def test_threads_leave_torchs_generator_as_it_was():
    """The second thread asks for its seed while the first is inside, and would leave after it."""
    inside, left = threading.Event(), threading.Event()

    def second():
        with device.seeded("second"):
            inside.set()
            left.wait()

    before, thread = torch.get_rng_state(), threading.Thread(target=second)
    with device.seeded("first"):
        thread.start()
        inside.wait(0.1)
    left.set()
    thread.join()
    assert torch.equal(torch.get_rng_state(), before)


def test_a_cosine_by_step_ends_at_its_floor(make_trainer, monkeypatch):
    rates, step = [], Updater.__call__
    monkeypatch.setattr(
        Updater,
        "__call__",
        lambda self, *batch: rates.append(self.optimizer.param_groups[0]["lr"]) or step(self, *batch),
    )
    schedule = {"OPTIM.LR": 0.3, "OPTIM.MIN_LR": 0.1, "OPTIM.LR_PER_STEP": True, "OPTIM.WARMUP_EPOCH": 0}
    make_trainer("CoOp", schedule | {"DATALOADER.TRAIN_X.BATCH_SIZE": 5, "TEST.NO_TEST": True}).run()
    assert rates == pytest.approx([0.3, 0.2 + 0.1 / 2**0.5, 0.2, 0.2 - 0.1 / 2**0.5])
