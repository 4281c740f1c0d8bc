"""What only CUDA has: half precision, captured steps and its own attention kernels."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from coopkit.backbones import Images, load_backbone
from coopkit.engine import TRAINER_REGISTRY
from coopkit.engine.loop.training import Updater
from coopkit.trainers.coop import CoOp
from support.runs import predictions, weights
from support.tiny_backbones import write_dinov2, write_siglip

pytestmark = pytest.mark.gpu

METHODS = {name: TRAINER_REGISTRY.get(name) for name in TRAINER_REGISTRY.names()}
WITH_EPOCHS = [name for name, method in METHODS.items() if method.trainable and method.has_epochs]
CAPTURABLE = [name for name in WITH_EPOCHS if METHODS[name].capturable]
FOUR_STEPS = {"DATASET.NUM_SHOTS": 2, "OPTIM.WARMUP_EPOCH": 0, "OPTIM.LR": 1e-3, "TEST.NO_TEST": True}
FOUR_STEPS |= {"TRAIN.CAPTURE": True}
FULL_SIZE = {"MODEL.BACKBONE.NAME": "ViT-B/16", "PRECISION": "auto"}  # CUDA chooses its kernels by the shapes


@pytest.fixture
def replays(monkeypatch):
    """A list that grows with each replay of a graph."""
    calls, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: calls.append(1) or replay(graph))
    return calls


@pytest.fixture
def repeatable_attention():
    """CUDA's fused attention kernels add up their gradients in an order that changes from call to call."""
    with sdpa_kernel(SDPBackend.MATH):
        yield


def assert_same_bits(first, second):
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=0)


@pytest.mark.parametrize("name", METHODS)
def test_half_precision_is_close_to_fp32(make_trainer, tmp_path, name):
    confidences = {}
    for precision in ("fp32", "bf16", "fp16"):
        make_trainer(name, {"OPTIM.LR": 1e-4, "PRECISION": precision, "OUTPUT_DIR": tmp_path / precision}).run()
        confidences[precision] = [line["confidence"] for line in predictions(tmp_path / precision)]
    assert confidences["bf16"] == pytest.approx(confidences["fp32"], abs=0.1)
    assert confidences["fp16"] == pytest.approx(confidences["fp32"], abs=0.1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("write", [write_siglip, write_dinov2])
def test_a_librarys_backbone_in_half_precision_is_close_to_fp32(tmp_path, write, dtype):
    def features(device, dtype):
        backbone = load_backbone(str(tmp_path), device, dtype)
        pixels = torch.randn(3, 3, *[backbone.image_size] * 2, generator=torch.Generator().manual_seed(0))
        texts = [backbone.encode_text(["a dog"])] if "text" in backbone.offers else []
        return torch.cat([Images(backbone, pixels).features, *texts]).cpu()

    write(tmp_path)
    assert torch.cosine_similarity(features("cuda", dtype), features("cpu", torch.float32)).min() > 0.99


@pytest.fixture
def train_both_ways(make_trainer, tmp_path, replays):
    def train(name, settings):
        make_trainer(
            name, FOUR_STEPS | settings | {"TRAIN.CAPTURE": False, "OUTPUT_DIR": tmp_path / "uncaptured"}
        ).run()
        assert not replays
        make_trainer(name, FOUR_STEPS | settings).run()
        return tmp_path / "run", tmp_path / "uncaptured"

    return train


@pytest.mark.usefixtures("repeatable_attention")
@pytest.mark.parametrize("name", CAPTURABLE)
@pytest.mark.parametrize("size", [{}, {"PRECISION": "fp16"}, FULL_SIZE], ids=["fp32", "fp16", "full size"])
def test_a_captured_run_has_the_bits_of_an_uncaptured_one(train_both_ways, replays, name, size):
    assert_same_bits(*train_both_ways(name, size))
    assert len(replays) == 4 or (len(replays) > 4 and size.get("PRECISION") == "fp16")  # an overflow repeats its step


@pytest.mark.parametrize("name", CAPTURABLE)
def test_with_fused_attention_a_captured_run_differs_only_by_rounding(make_trainer, train_both_ways, replays, name):
    settings = FULL_SIZE | {"OPTIM.NAME": "sgd"}  # Adam would magnify rounding near 0
    start = {key: p.detach().cpu() for key, p in make_trainer(name, FOUR_STEPS | settings).method.named_parameters()}
    captured, uncaptured = map(weights, train_both_ways(name, settings))
    for key, first in start.items():
        error, learned = (captured[key] - uncaptured[key]).norm(), (uncaptured[key] - first).norm()
        assert error <= 0.05 * learned + 2e-7 * first.norm(), key
    assert len(replays) == 4


@pytest.mark.usefixtures("repeatable_attention")
@pytest.mark.parametrize("name", WITH_EPOCHS)
def test_a_resumed_run_has_the_same_bits(make_trainer, tmp_path, monkeypatch, name):
    make_trainer(name, FOUR_STEPS | FULL_SIZE | {"OUTPUT_DIR": tmp_path / "unbroken"}).run()
    steps, step = [], Updater.__call__

    def stopping(self, *batch):
        steps.append(1)
        if len(steps) == 3:
            raise KeyboardInterrupt
        return step(self, *batch)

    monkeypatch.setattr(Updater, "__call__", stopping)
    with pytest.raises(KeyboardInterrupt):
        make_trainer(name, FOUR_STEPS | FULL_SIZE).run()
    make_trainer(name, FOUR_STEPS | FULL_SIZE).run()
    assert_same_bits(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.usefixtures("repeatable_attention")
@pytest.mark.parametrize(
    ("factor", "reason"),
    [
        (lambda labels: 1 + labels[0].item(), "waits for the GPU"),
        (lambda labels: 1 + torch.rand(()).item(), "draws random numbers on the CPU"),
    ],
    ids=["waits", "draws"],
)
def test_a_step_that_a_graph_would_get_wrong_is_not_captured(train_both_ways, monkeypatch, replays, factor, reason):
    losses = CoOp.losses

    def weighted(self, images, labels):
        logits, terms = losses(self, images, labels)
        return logits, {"ce": factor(labels) * terms["ce"]}

    monkeypatch.setattr(CoOp, "losses", weighted)
    run, uncaptured = train_both_ways("CoOp", {})
    assert_same_bits(run, uncaptured)
    assert not replays
    assert reason in (run / "log.txt").read_text()


@pytest.mark.parametrize("capture", [False, True])
@pytest.mark.parametrize("name", CAPTURABLE)
def test_a_step_on_a_pinned_batch_never_waits_for_the_gpu(make_trainer, name, capture):
    trainer = make_trainer(name)
    batch = next(trainer.model.loader(trainer.test_items))
    assert batch["img"].is_pinned()
    update = Updater(trainer.method, trainer.cfg.OPTIM, capture)
    update(batch["img"], batch["label"])
    torch.cuda.set_sync_debug_mode("error")
    try:
        update(batch["img"], batch["label"])
    finally:
        torch.cuda.set_sync_debug_mode("default")
