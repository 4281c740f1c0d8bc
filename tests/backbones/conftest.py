import shutil

import pytest

from support.tiny_backbones import write_tiny_resnet, write_tiny_transformers_clip


@pytest.fixture(scope="session")
def resnet(tmp_path_factory):
    """Its folder, and open_clip's model."""
    folder = tmp_path_factory.mktemp("resnet")
    return folder, write_tiny_resnet(folder)


@pytest.fixture(scope="session")
def _transformers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("transformers")
    write_tiny_transformers_clip(folder)
    return folder


@pytest.fixture
def transformers_folder(_transformers, tmp_path):
    """A copy that a test may change."""
    return shutil.copytree(_transformers, tmp_path / "transformers")


@pytest.fixture
def open_clip_folder(tiny_backbone, tmp_path):
    return shutil.copytree(tiny_backbone, tmp_path / "open_clip")
