"""The writer of the full-size folders, given the tiny checkpoints' sizes."""

import json
from unittest import mock

import pytest
import torch

import full_size_folders
import omni_rt
from full_size_folders import MODELS, write_folder
from omni_models.families.bagel.stored_model import StoredModel
from omni_models.families.registry import PUBLISHED, open_model

CPU = torch.device("cpu")


@pytest.fixture
def shrink(families, tmp_path, monkeypatch):
    """Gives a published model its tiny checkpoint's configs, and returns its hub id."""
    monkeypatch.setenv("FULL_SIZE_DIR", str(tmp_path))
    monkeypatch.setattr(full_size_folders, "MAX_SHARD_BYTES", 100_000)

    # Bagel's VAE has no config, so a dummy one would keep its real size.
    tiny_bagel = open_model(str(families["bagel"].checkpoint)).stored
    read = StoredModel.read
    monkeypatch.setattr(StoredModel, "read", lambda source: read(source) if source.folder else tiny_bagel)

    def shrink(name):
        hub_id, _ = MODELS[name]
        files = {path: families[name].checkpoint / path for path in PUBLISHED[hub_id]}
        tiny_configs = {path: json.loads(file.read_text()) for path, file in files.items() if file.exists()}
        monkeypatch.setitem(PUBLISHED, hub_id, PUBLISHED[hub_id] | tiny_configs)
        return hub_id

    return shrink


def generate(request, model, **options):
    with omni_rt.Engine(model, device="cpu", **options) as engine:
        return engine.generate(**request)


@pytest.mark.parametrize("name", MODELS)
def test_a_folder_draws_what_the_dummy_model_does(name, shrink, families):
    hub_id = shrink(name)
    request = families[name].request | {"prompt": 'write "2077" in red'}
    from_folder = generate(request, write_folder(name, CPU))
    dummy = generate(request, hub_id, load_format="dummy")
    assert len(set(dummy.images[0].tobytes())) > 100
    assert from_folder.images == dummy.images
    assert from_folder.text == dummy.text
    assert from_folder.usage == dummy.usage


def test_an_interrupted_write_leaves_no_folder_and_can_be_repeated(shrink, tmp_path):
    shrink("bagel")
    folder = write_folder("bagel", CPU)
    interrupt = mock.patch.object(full_size_folders, "random_tensor", side_effect=KeyboardInterrupt)
    with interrupt, pytest.raises(KeyboardInterrupt):
        write_folder("bagel", CPU)
    assert not folder.exists()

    write_folder("bagel", CPU)
    assert list(tmp_path.iterdir()) == [folder]
