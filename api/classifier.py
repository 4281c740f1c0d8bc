"""The classifier of the Python API, which is fitted, loaded from a file, or zero-shot."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray

from coopkit.backbones import FeatureCache
from coopkit.configs import CONFIG_DIR
from coopkit.datasets import DatasetBase, Datum, dataset_class
from coopkit.datasets.image_folder import ImageFolder
from coopkit.engine import TRAINER_REGISTRY, Model, Step, load_model, setup_cfg
from coopkit.engine.classes import describe, read_descriptions
from coopkit.engine.device import own_precision
from coopkit.engine.model.settings import model_settings
from coopkit.engine.runs.setup import model_for
from coopkit.engine.trust.calibration import Calibrate, Calibration
from coopkit.engine.trust.other_things import RejectOtherThings, encode_things
from coopkit.engine.trust.pile import AdaptToPile, worth_labelling
from coopkit.evaluation import chosen_splits, evaluation_of, labels_of
from coopkit.inputs import ClassNames, ManyImages, PathLike, class_names, image_files
from coopkit.labelled import data_options_of, labelled_images, source_name
from coopkit.outputs import check_output
from coopkit.predictions import Evaluation, HeldOut, Prediction, Unreadable, VerifierCheck
from coopkit.sorting import Sorter, outside, sorting_into
from coopkit.streaming import Pipeline, Scored, readable
from coopkit.trainers.parts.matching import trained_rows
from coopkit.trainers.ridge import UNSEEN, Ridge
from coopkit.utils.config import Settings
from coopkit.utils.digests import file_digests
from coopkit.utils.errors import ConfigError, DataError, unknown_name
from coopkit.utils.logs import log
from coopkit.utils.text import name_key

if TYPE_CHECKING:
    from coopkit.trainers.g2d import Verify

ZERO_SHOT = "ZeroshotCLIP"
OWN_DATA: Settings = {"DATASET.NAME": ImageFolder.__name__, "OUTPUT_DIR": "", "TEST.CACHE_MB": 0}
LABELS, CALIBRATION, HELD_OUT = "labels", "calibration", "held_out"  # keys in a model file's extras
REJECTS = "rejects"  # the key that says whether a zero-shot model marks images as unknown
THINGS = "things"  # the key of the text features of everyday things, if Ridge has classes without images
PILE_CACHE = 4096  # megabytes for the features of images that are looked at in every round of labelling


class OwnImages(DatasetBase):
    """Splits that are already chosen, with ImageFolder's template."""

    config_name = ImageFolder.config_name


class Classifier:
    """An image classifier. Create one with `fit`, `load` or `zero_shot`."""

    @own_precision()
    def __init__(self, model: Model) -> None:
        check_predicts(model.method_class.__name__)
        self._model, self._names = model, tuple(model.extras.get(LABELS, model.classes.names))
        self._own_steps = model.method.steps()
        self._calibration = Calibration(**model.extras[CALIBRATION]) if CALIBRATION in model.extras else None
        self._fitted = self._calibration, model.classes.names  # `with_classes` can bring back a class that it dropped
        self._scorer, by_text = model.scorer(), None
        if THINGS in model.extras and isinstance(model.method, Ridge):
            by_text = RejectOtherThings(model.method.unseen_texts(self._scorer.class_features), model.extras[THINGS])
        elif not self._calibration and model.extras.get(REJECTS) and "text" in model.backbone.offers:
            by_text = RejectOtherThings.of(model.backbone, model.classes)
        if step := Calibrate(self._calibration, len(self._names), by_text) if self._calibration else by_text:
            self._own_steps.append(step)
        self._scorer.with_features = any(step.needs_features for step in self._own_steps)
        self._adapt: AdaptToPile | None = None
        self._verify: Verify | None = None

    @cached_property
    @own_precision()
    def _things(self) -> torch.Tensor:
        return self._model.extras[THINGS] if THINGS in self._model.extras else encode_things(self._model.backbone)

    @property
    def _steps(self) -> list[Step]:
        return [*self._own_steps, *filter(None, (self._adapt, self._verify))]

    def _pipeline(self, for_pile: bool = False, cache: bool = False) -> Pipeline:
        """`for_pile` keeps the features. `cache` turns the feature cache on, if the settings have not."""
        scorer, features = copy.copy(self._scorer), self._model.cache
        scorer.with_features |= for_pile or bool(self._adapt)
        return Pipeline(self._model, scorer, self._steps, features or (FeatureCache(PILE_CACHE) if cache else None))

    @property
    def held_out(self) -> HeldOut | None:
        """The accuracy that `fit` measured, or None.

        It does not apply after changing the classes or adding a verifier.
        """
        stored = self._model.extras.get(HELD_OUT)
        return HeldOut.from_plain(stored) if stored and not self._verify else None

    @property
    def classes(self) -> list[str]:
        return list(self._names)

    @property
    def trainer(self) -> str:
        return self._model.settings["TRAINER.NAME"]

    @property
    def backbone(self) -> str:
        return self._model.settings["MODEL.BACKBONE.NAME"]

    def __repr__(self) -> str:
        names = ", ".join(map(repr, self._names[:5])) + ", ..." * (len(self._names) > 5)
        verifier = f", verified by {self._verify.verifier.settings.model}" if self._verify else ""
        return f"<Classifier: {self.trainer} on {self.backbone}{verifier}; {len(self._names)} classes: {names}>"

    def with_classes(self, classes: ClassNames, descriptions: PathLike | None = None) -> "Classifier":
        """Return a classifier that chooses among other classes, which the model need not have been trained on."""
        labels, old, settings = class_names(classes), self._model.classes, {}
        rows = trained_rows(labels, self._names).tolist()
        renamed = {row for row, name in enumerate(old.names) if name != self._names[row]}
        names = [old.names[row] if row in renamed else label for label, row in zip(labels, rows, strict=True)]
        if len(set(map(name_key, names))) < len(names):
            raise ConfigError("One of these classes has the name that another had before `rename`. Choose another.")
        known: dict[str, list[str]] = {}
        if self._model.method_class.uses_descriptions:
            known = _shipped_descriptions(old.dataset)
            known |= {name: list(texts) for name, texts in zip(old.names, old.descriptions, strict=False) if texts}
        texts = describe(names, known)
        if descriptions:
            check_reads_descriptions(self.trainer)
            settings["DATASET.DESCRIPTIONS"] = file = Path(descriptions).expanduser()
            given = describe(labels, read_descriptions(file))
            if not any(given):
                raise DataError(f"{descriptions} describes none of these classes. Use their names as its keys.")
            texts = [new or kept for new, kept in zip(given, texts, strict=True)]
        model = self._model.with_classes(replace(old, names=names, descriptions=texts), settings)
        model.extras = {LABELS: labels, REJECTS: self._model.extras.get(REJECTS, False)}
        fitted, fitted_names = self._fitted
        if calibration := fitted and fitted.for_classes(trained_rows(names, fitted_names).tolist()):
            model.extras[CALIBRATION] = vars(calibration)
        if isinstance(model.method, Ridge) and (model.method.rows == UNSEEN).any() and "text" in model.backbone.offers:
            model.extras[THINGS] = self._things
        other = Classifier(model)
        other._adapt, other._fitted = self._adapt, self._fitted
        if self._verify:
            other._verify = copy.copy(self._verify)  # with the same generator
            other._verify.names = names
        return other

    def rename(self, labels: Mapping[Any, str]) -> "Classifier":
        """Return a classifier with new labels for some classes, and the same scores."""
        new = {name_key(str(old)): str(label).strip() for old, label in labels.items()}
        keys = set(map(name_key, self._names))
        if absent := [old for old in map(str, labels) if name_key(old) not in keys]:
            raise unknown_name("class", absent[0], self._names)
        names = [new.get(name_key(name), name) for name in self._names]
        if not all(names) or len(set(map(name_key, names))) < len(keys):
            raise ConfigError("After renaming, a label would be blank, or two classes would share one. Choose others.")
        other = copy.copy(self)
        other._model, other._names = copy.copy(self._model), tuple(names)
        other._model.extras = self._model.extras | {LABELS: names}
        if stored := copy.deepcopy(self._model.extras.get(HELD_OUT)):
            for part in filter(None, (stored["trained"], stored["zero_shot"])):
                part["per_class"] = {new.get(name_key(name), name): value for name, value in part["per_class"].items()}
            stored["untested"] = tuple(new.get(name_key(name), name) for name in stored["untested"])
            other._model.extras[HELD_OUT] = stored
        return other

    def threshold(self, precision: float) -> tuple[float, float | None]:
        """Return the lowest confidence that gives this precision, and the share of images expected to reach it.

        The second is None where no held-out images were scored on these classes. Unknown images never count as kept.
        """
        if not 0 < precision < 1:
            raise ConfigError(f"The precision is {precision}, but must be between 0 and 1, such as 0.95.")
        if not self._calibration or self._verify:
            cause = "A verifier's confidences are not" if self._verify else "This model's confidences were never"
            fix = "Use a model from `coopkit fit`" + ", without a verifier" * bool(self._verify)
            raise ConfigError(f"{cause} calibrated, so no precision can be promised. {fix}.")
        return self._calibration.threshold(precision)

    def with_verifier(self, model: str, answers: PathLike | None = None, **settings: Any) -> "Classifier":
        """Return a classifier with G2D, in which a generative `model` picks among each doubtful image's best classes.

        `settings` are the fields of `coopkit.vlm.VerifierSettings`, but the defaults are more cautious than the
        paper's: a trained model sends the verifier no image until `theta_high` is set. `check_verifier` finds a value.
        Replies are kept in, and reused from, `answers`.
        """
        from coopkit.trainers.g2d import Verify
        from coopkit.vlm.settings import ROUTING, cautious_settings

        other, store = copy.copy(self), Path(answers) if answers else None
        precision, trained = self._model.settings["PRECISION"], self._model.method_class.trainable
        other._verify = Verify(cautious_settings(model, trained, settings), store, self._model.method, precision)
        other._verify.awaits_threshold = trained and not ROUTING & settings.keys()
        return other

    def with_adaptation(self) -> "Classifier":
        """Return a classifier that lets the images of one call inform each other's labels.

        It keeps all their features.
        """
        other = copy.copy(self)
        other._adapt = AdaptToPile()
        return other

    def predict(
        self, images: ManyImages, classes: ClassNames | None = None, *, adapt: bool = False
    ) -> list[Prediction]:
        """Return a prediction for each image, in order. A folder stands for all images in and below it."""
        model = self if classes is None else self.with_classes(classes)
        model = model.with_adaptation() if adapt else model
        return list(map(model._prediction, readable(model._pipeline().with_bar(images, "predicting"))))

    def stream(self, images: ManyImages, *, progress: bool = False) -> Iterator[Prediction | Unreadable]:
        """Yield predictions like `predict`, but in constant memory, and continue after an image that cannot be read."""
        pipeline = self._pipeline()
        return self._results(pipeline.with_bar(images, "predicting") if progress else pipeline(images))

    def embed(self, images: ManyImages) -> NDArray[np.float32]:
        """Return the features that the model classifies by, as a row of unit length for each image, in order."""
        return self._embedded(images, skip_unreadable=False)[0]

    def evaluate(
        self,
        images: Any,
        labels: Iterable[Any] | None = None,
        *,
        split: str | None = None,
        skip_unreadable: bool = False,
        report: PathLike | None = None,
        **options: Any,
    ) -> Evaluation:
        """Evaluate on the test split of labelled images, or else on their validation split, or else on all.

        `split` chooses "train", "val", "test" or "all" instead. `report` is an HTML page to write.
        """
        from coopkit.report.scorecard import check_report, write_evaluation_report

        source, page = source_name(images), None if report is None else check_report(report)
        with labelled_images(images, labels, data_options_of(self.evaluate, options), self._names) as found:
            predictions, right, splits = self._labelled(chosen_splits(found, split, source), source, skip_unreadable)
            evaluation = evaluation_of(predictions, right, splits, found.groups, self._trained_on)
            if page:
                write_evaluation_report(page, evaluation, predictions, right, source, found.origins)
        return evaluation

    def check_verifier(
        self,
        images: Any,
        labels: Iterable[Any] | None = None,
        *,
        split: str | None = None,
        skip_unreadable: bool = False,
        **options: Any,
    ) -> VerifierCheck:
        """Measure whether this classifier's verifier helps on labelled images, and find its threshold and weight.

        The arguments are those of `evaluate`. Images that trained the model are left out.
        """
        from coopkit.verifier_check import check_verifier, checkable, unseen_splits

        if not self._verify:
            raise ConfigError("This classifier has no verifier to check. Add one with `with_verifier`.")
        verifier, source, plain = checkable(self._verify.verifier), source_name(images), copy.copy(self)
        plain._verify = None
        with labelled_images(images, labels, data_options_of(self.check_verifier, options), self._names) as found:
            splits = unseen_splits(chosen_splits(found, split, source), self._trained_on, source)
            predictions, right, _ = plain._labelled(splits, source, skip_unreadable)
            return check_verifier(verifier, predictions, right, self._verify.names, found.groups)

    def to_label(self, images: ManyImages, count: int, *, cache: bool = True) -> list[Prediction]:
        """Return the `count` image files that are most worth labelling, best first. Training images are left out.

        With `cache`, their features stay on disk, so that the next round and the next `fit` need not encode them.
        """
        return self._to_label(image_files(images), count, cache)[0]

    def sort_into(self, images: ManyImages, folder: PathLike, precision: float | None = None) -> dict[str, int]:
        """Link or copy image files into a subfolder for each class, `_unsure` or `_unknown`, and count those in each.

        A call that was stopped continues when it is repeated. An image that cannot be read is left out with a warning.
        """
        threshold = None if precision is None else self.threshold(precision)[0]
        paths = outside(image_files(images), folder)
        with sorting_into(folder, self._names, threshold) as sorter:
            for result in sorter.placing(self._resumed(paths, sorter)):
                if isinstance(result, Unreadable):
                    log.warning("%s", result.error)
        return dict(sorter.counts)

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        """Write one file, which `load` can read on any machine that has the backbone. A verifier is not saved."""
        if self._model.settings["DATASET.DESCRIPTIONS"] and not self._model.method_class.trainable:
            raise ConfigError(f"{self.trainer} learns nothing, and needs its description file. Keep that file instead.")
        self._model.save(check_output(path, overwrite))

    def export(self, path: PathLike, overwrite: bool = False, *, int8: bool = False) -> None:
        """Write one ONNX file that takes pictures of any size and runs without PyTorch.

        This needs the extra `export`.
        """
        from coopkit.export import export_model

        export_model(self._model, self._steps, self._names, check_output(path, overwrite), int8)

    # What the commands share with the methods above

    def _labelled(
        self, splits: Mapping[str, Sequence[Datum]], source: str, skip_unreadable: bool
    ) -> tuple[list[Prediction], list[int], list[str]]:
        """Return the prediction, the true class and the split of each image that can be read."""
        split_of = {item: name for name, items in splits.items() for item in items}
        truth = labels_of(split_of, self._names, self._model.classes.names, source)
        results = self._pipeline().with_bar([item.impath for item in split_of], "evaluating")
        predictions = list(map(self._prediction, readable(results, skip_unreadable)))
        read = {prediction.path for prediction in predictions}
        if not (items := [item for item in split_of if item.impath in read]):
            raise DataError(f"None of the images of {source} can be read. Check the files.")
        return predictions, [truth[item] for item in items], [split_of[item] for item in items]

    def _embedded(self, images: ManyImages, skip_unreadable: bool) -> tuple[NDArray[np.float32], list[str | None]]:
        results = readable(Pipeline.of_features(self._model).with_bar(images, "encoding"), skip_unreadable)
        rows = [(image.features.numpy(), image.path) for image in results]
        return np.stack([row for row, _ in rows]) if rows else np.zeros((0, 0), np.float32), [path for _, path in rows]

    def _to_label(self, paths: Sequence[str], count: int, cache: bool) -> tuple[list[Prediction], list[Unreadable]]:
        if count < 1:
            raise ConfigError(f"Cannot pick {count} images to label. Ask for 1 or more.")
        seen, new = set(self._trained_on or ()), []
        for path, digest in zip(paths, file_digests(paths), strict=True):
            if not digest or digest not in seen:  # of several copies, only the first is a candidate
                new.append(path)
                seen.add(digest)
        results = list(self._pipeline(for_pile=True, cache=cache).with_bar(new, "predicting"))
        unreadable = [result for result in results if isinstance(result, Unreadable)]
        pile = list(readable(results, skip=True))
        if len(pile) < count:
            log.warning("Only %d image(s) are left to pick: the others trained the model, or are copies", len(pile))
        if not pile:
            return [], unreadable
        features = torch.stack([image.features.half() for image in pile])
        probabilities = torch.stack([scores.probabilities[row] for scores, row in pile])
        predictions = list(map(self._prediction, pile))
        unknown = torch.tensor([prediction.unknown for prediction in predictions])
        return [predictions[row] for row in worth_labelling(features, probabilities, unknown, count)], unreadable

    def _resumed(self, paths: list[str], sorter: Sorter) -> Iterator[Prediction | Unreadable]:
        """Keep results for a repeated call, or keep features instead if a prediction depends on the other images."""
        if any(step.whole_set for step in self._steps):
            return self._results(self._pipeline(cache=True).with_bar(paths, "predicting"))
        return sorter.remembered(paths, self._fingerprint(), lambda new: self.stream(new, progress=True))

    def _fingerprint(self) -> str:
        """Return a digest of everything that a prediction depends on."""
        model, verifier = self._model, self._verify and self._verify.verifier.settings
        running = (model.backbone.fingerprint, model.precision, model.settings["TEST.INT8"], model.extras.get(REJECTS))
        digest = sha256(ascii((model_settings(model.settings), model.classes, running, verifier)).encode())
        calibration = model.extras.get(CALIBRATION, {})
        for value in (self._scorer.class_features, *model.method.state_dict().values(), *calibration.values()):
            if isinstance(value, torch.Tensor | float):
                digest.update(torch.as_tensor(value).detach().cpu().float().numpy().tobytes())
        return digest.hexdigest()[:16]

    @property
    def _trained_on(self) -> Sequence[str] | None:
        return self._model.trained_on if self._model.method_class.trainable else ()

    def _results(self, images: Iterable[Scored | Unreadable]) -> Iterator[Prediction | Unreadable]:
        return (image if isinstance(image, Unreadable) else self._prediction(image) for image in images)

    def _prediction(self, image: Scored) -> Prediction:
        names, decision = self._names, image.scores.decisions[image.row]
        label, probabilities = decision.label, image.scores.probabilities[image.row].numpy().copy()
        details = {key: decision.details[key] for key in ("route", "unknown") if key in decision.details}
        return Prediction(names[label], decision.confidence, image.path, label, names, probabilities, **details)


def load(path: PathLike, *, backbone: str | None = None, settings: Mapping[str, Any] | None = None) -> Classifier:
    """Load a classifier from a model file, or from the output folder of a training run.

    `backbone` says where its pretrained weights are on this machine. `settings` are config keys, such as PRECISION.
    """
    return Classifier(load_model(path, OWN_DATA | named_settings(backbone=backbone) | dict(settings or {})))


def zero_shot(
    classes: ClassNames,
    *,
    trainer: str = ZERO_SHOT,
    prompt: str | None = None,
    descriptions: PathLike | None = None,
    backbone: str | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Classifier:
    """Make a classifier from the class names alone.

    `prompt` is a template such as "a photo of a {}.", and `trainer` is a method that learns nothing.
    """
    named = named_settings(trainer=trainer, prompt=prompt, descriptions=descriptions, backbone=backbone)
    cfg = setup_cfg(OWN_DATA | {"SEED": 1} | named | dict(settings or {}))
    method = TRAINER_REGISTRY.get(cfg.TRAINER.NAME)
    if method.trainable:
        raise ConfigError(f"{method.__name__} must be trained first. Use it with fit.")
    model = model_for(cfg, OwnImages(classnames=class_names(classes)))
    own_features = method.overrides("image_features") or method.overrides("features_and_logits")
    model.extras = {REJECTS: not own_features}  # those could not be compared with texts
    return Classifier(model)


def named_settings(**arguments: Any) -> Settings:
    """Return the config keys behind the API's arguments, for those that are given."""
    keys = {
        "trainer": "TRAINER.NAME",
        "backbone": "MODEL.BACKBONE.NAME",
        "prompt": "DATASET.PROMPT",
        "descriptions": "DATASET.DESCRIPTIONS",
        "shots": "DATASET.NUM_SHOTS",
        "epochs": "OPTIM.MAX_EPOCH",
        "seed": "SEED",
    }
    if arguments.get("descriptions"):
        check_reads_descriptions(arguments["trainer"])
    return {keys[name]: value for name, value in arguments.items() if value is not None}


def check_predicts(trainer: str) -> None:
    if TRAINER_REGISTRY.get(trainer).overrides("decide"):  # which needs labels and a run's folder
        raise ConfigError(f"{trainer} is not a classifier on its own. Add it to one with predict --verifier.")


def check_reads_descriptions(trainer: str) -> None:
    if not (chosen := TRAINER_REGISTRY.get(trainer)).uses_descriptions:
        methods = map(TRAINER_REGISTRY.get, TRAINER_REGISTRY.names())
        readers = [m.__name__ for m in methods if m.uses_descriptions and m.trainable == chosen.trainable]
        others = f", or choose a trainer that does: {', '.join(readers)}" if readers else ""
        raise ConfigError(f"{trainer} reads no descriptions. Leave them out{others}.")


def _shipped_descriptions(dataset: str) -> dict[str, list[str]]:
    """Return a published dataset's descriptions, so that its model scores the other classes as its run would."""
    try:
        file = CONFIG_DIR / "descriptions" / f"{dataset_class(dataset).descriptions}.json"
    except ConfigError:
        return {}
    return read_descriptions(file) if file.is_file() else {}
