"""Every setting is recorded unless it is marked otherwise, and open ones follow the folder."""

import dataclasses
import json
from functools import partial

import pytest
from support import SMALL_DIGITS, Command, everything, save_class_folders, save_generator

import proxygen
from proxygen.commands import COMMANDS
from proxygen.errors import Refused
from proxygen.pipeline import document, steps
from proxygen.settings.training import Train
from proxygen.store.folder import Folder
from proxygen.training import defaults


@pytest.fixture(scope="module")
def calls(digits, generator, samples, labellers, labels, proxy, robust, shared):
    """For each command, its inputs, and settings other than the defaults."""
    short = {"steps": 2, "batch_size": 8, "seed": 3, "average": 0.5, "decay_norms": False}
    tested = {"model": robust, "data": digits, "count": 10}
    save_class_folders(shared / "folders", "ab", 2)
    reading = {"size": 4, "max_size": 9, "labels": "none", "splits": "none", "ignore": ["b"]}
    reading |= {"images": "x", "layout": "hwc", "black": 0, "white": 9, "background": "grey"}
    return {
        "import": ({"source": shared / "folders"}, reading),
        "fit generator": ({"data": digits}, short | {"width": 8, "conditional": True}),
        "fit classifier": ({"data": digits}, short | {"label_smoothing": 0.1}),
        "sample": ({"model": generator, "count": 5}, {"sampler": "ddim", "steps": 2, "seed": 3}),
        "label": ({"images": samples, "classifier": labellers, "data": digits}, {"copies": True}),
        "filter": ({"labels": labels}, {"min_confidence": 0.1, "agreement": False}),
        "train": (
            {"real": digits, "synthetic": proxy},
            short | {"method": "trades", "option": ["beta=2"], "synthetic_fraction": 0.3},
        ),
        "evaluate": (tested, {"attack": "pgd", "attack_steps": 3, "restarts": 2, "curve": [0.2]}),
        "certify": (tested, {"sigma": 0.3, "draws": 20, "alpha": 0.1}),
        "assess": (
            {"proxy": proxy, "real": digits, "features": labellers[0]},
            {"count": 20, "steps": 1, "norm": "l2"},
        ),
    }


@pytest.mark.parametrize("name", sorted(COMMANDS.keys() - {"report", "export", "status", "verify"}))
def test_open_settings_take_the_folders_values(name, calls, tmp_path):
    (inputs, chosen), command = calls[name], COMMANDS[name]
    command.load()(**inputs, **chosen, out=tmp_path)
    before = everything(tmp_path)
    command.load()(**inputs, out=tmp_path)
    assert everything(tmp_path) == before

    fields = dataclasses.fields(command.settings)
    recorded = {each.name for each in fields if each.metadata["recorded"]}
    assert recorded - {"family"} <= Folder.open(tmp_path).fingerprint.keys()


def test_a_new_setting_is_recorded_unless_it_is_marked():
    class Later(Train):
        awp: float = proxygen.setting("", default=0.005)
        log_every: int = proxygen.setting("", default=5, recorded=False)

    earlier, later = (kind(real="x", out="y").fingerprint() for kind in (Train, Later))
    assert later == earlier | {"awp": 0.005}


def test_a_given_setting_is_refused_even_if_it_is_the_default(generator, tmp_path):
    arguments = ["sample", "--model", generator, "--count", 2, "--out", tmp_path / "out"]
    assert Command(tmp_path / "log", *arguments, "--seed", 1, "--steps", 2).wait() == 0
    left_open = Command(tmp_path / "log", *arguments)
    assert left_open.wait() == 0 and "Going on with --seed 1" in left_open.err
    given = Command(tmp_path / "log", *arguments, "--seed", 0)
    assert given.wait() == 2 and "seed: 1 there, 0 now" in given.err


@pytest.mark.parametrize("change", [{"sample_size": 16}, {"flip_sin_to_cos": False}])
def test_a_generators_configuration_counts(change, digits, tmp_path):
    model = save_generator(tmp_path / "model")
    jobs = [
        partial(proxygen.sample, model=model, count=2, steps=1, out=tmp_path / "pool"),
        partial(proxygen.fit_generator, data=digits, init=model, steps=0, out=tmp_path / "tuned"),
    ]
    config = model / "unet/config.json"
    original = json.loads(config.read_text())
    for job in jobs:
        job()
        # As another release of diffusers would have saved it.
        config.write_text(json.dumps({k: v for k, v in original.items() if k != "act_fn"}))
        job()
        config.write_text(json.dumps(original | change))
        with pytest.raises(Refused, match="config: |images of size"):
            job()
        config.write_text(json.dumps(original))


def test_a_run_survives_a_change_of_defaults(digits, tmp_path, monkeypatch):
    monkeypatch.setattr(defaults, "_MIN_STEPS", 400)
    assert proxygen.fit_classifier(data=digits, out=tmp_path).steps == 400
    monkeypatch.undo()
    assert proxygen.fit_classifier(data=digits, out=tmp_path).first_step == 400


def test_a_baseline_keeps_its_models_recipe_when_overrides_are_left_out(proxy, tmp_path):
    data = f"model.synthetic={proxy}"
    for stage in ("real", "model"):
        overrides = [data, "model.steps=3", "model.lr=0.001"]
        proxygen.run(pipeline="digits", set=overrides, only=stage, out=tmp_path)
    proxygen.run(pipeline="digits", set=[data], only="baseline", out=tmp_path)
    model, baseline = (Folder.open(tmp_path / name).fingerprint for name in ("model", "baseline"))
    differing = {key for key in model if model[key] != baseline[key]}
    assert differing == {"synthetic", "synthetic_fraction", "gamma"}
    assert baseline["steps"] == 3


def test_a_shipped_pipelines_values_give_way_but_a_users_do_not(tmp_path, monkeypatch):
    settings = {"set": SMALL_DIGITS, "out": tmp_path / "run"}
    for stage in ("real", "baseline"):
        proxygen.run(pipeline="digits", only=stage, **settings)
    changed = tmp_path / "digits.toml"
    changed.write_text(
        document.pipeline_text("digits").replace("attack_steps = 7", "attack_steps = 5")
    )
    with pytest.raises(Refused, match="attack_steps: 7 there, 5 now"):
        proxygen.run(pipeline=changed, only="baseline", **settings)

    monkeypatch.setattr(steps, "shipped", lambda: {"digits": changed})
    ran = proxygen.run(pipeline="digits", only="baseline", **settings)
    assert ran.stages["baseline"].first_step == 10
    settings["set"] = [*SMALL_DIGITS, "model.attack_steps=5"]
    with pytest.raises(Refused, match="attack_steps: 7 there, 5 now"):
        proxygen.run(pipeline="digits", only="baseline", **settings)
