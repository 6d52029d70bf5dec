"""`run --plan` and `--budget`. No test depends on a clock: where times matter, they are given."""

import json
from dataclasses import replace
from datetime import timedelta
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import Command, random_pixels

import proxygen
from proxygen.attacks.threat import Threat
from proxygen.errors import Refused
from proxygen.evaluation.suites import autoattack_suite
from proxygen.pipeline import stopwatch
from proxygen.pipeline.budget import plan_within
from proxygen.pipeline.plan import Planner
from proxygen.pipeline.rehearsal import Cost, Rehearsal
from proxygen.pipeline.steps import read_pipeline
from proxygen.ranks import Ranks
from proxygen.settings.pipelines import Run
from proxygen.settings.training import Train
from proxygen.stages.train import set_up
from proxygen.store.folder import Folder
from proxygen.training.loop import Loop

SHORT = ["data=digits", "fit_generator.steps=10", "fit_classifier.steps=30", "sample.count=300"]
SHORT += ["evaluate.attack=fgsm", "train.arch=tiny", "train.validation_count=8", "sample.steps=2"]


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    monkeypatch.setattr(stopwatch, "_TRAINING_SECONDS", 0)
    monkeypatch.setattr(stopwatch, "_ENOUGH_SECONDS", 0)


def test_a_plan_writes_nothing_and_tells_the_disk(tmp_path):
    settings = {"pipeline": "folder", "set": [*SHORT, "train.steps=5"], "out": tmp_path / "run"}
    plan = proxygen.run(**settings, plan=True)
    assert not (tmp_path / "run").exists() and not plan.not_planned
    assert plan.seconds == pytest.approx(sum(each.seconds for each in plan.stages.values()))
    assert all(each.seconds > 0 for each in plan.stages.values())

    ran = proxygen.run(**settings)
    for name in ("real", "generator", "labeller-a", "samples", "proxy", "model"):
        size = sum(it.stat().st_size for it in (tmp_path / "run" / name).rglob("*") if it.is_file())
        assert plan.stages[name].bytes == pytest.approx(size, rel=0.15), name
    assert proxygen.run(**settings, plan=True).seconds == 0
    with pytest.raises(Refused, match="steps: 5 there, 6 now"):
        proxygen.run(**settings | {"set": [*SHORT, "train.steps=6"]}, plan=True)

    learnt = [name for name in ("baseline", "model") if "at_chance" not in ran.stages[name].best]
    assert ran.better_model in (learnt or [None])


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("baseline.arch=resnet19", r"In \[baseline\]: --arch must be"),
        ("model.option.beta=2", "has no options"),
        ("model.batch_size=31", "cannot be half synthetic"),
        ("samples.steps=2000", "noise levels"),
        ("labels.copies=false", "no distances for --drop-copies"),
        ("baseline-test.norm=l2", "^In .baseline-test.: baseline was not trained for an l2"),
    ],
)
def test_a_plan_refuses_what_a_late_stage_would(setting, words, digits, tmp_path):
    with pytest.raises(Refused, match=words):
        proxygen.run(pipeline="folder", set=[*SHORT, setting], out=tmp_path / "run", plan=True)
    assert not (tmp_path / "run").exists()


def test_the_attacks_take_the_passes_that_a_plan_counts(monkeypatch):
    monkeypatch.setattr(stopwatch, "_ENOUGH_SECONDS", float("inf"))
    timer, layer = stopwatch.AttackTimer(), torch.nn.Linear(16, 4).requires_grad_(False)
    network = timer.unbreakable(lambda images: layer(images.flatten(1)))
    suite = autoattack_suite(network, Threat("linf", 0.1), classes=4, seed=0)
    for name, attack in suite.attacks.items():
        timer.seconds_a_pass(attack, torch.rand(1, 1, 4, 4))
        assert len(timer._calls) == pytest.approx(suite.passes[name], rel=0.05), name


@pytest.mark.parametrize(
    ("a_call", "an_image", "most"), [(0.4, 0.001, 1000), (0, 2, 16), (0.01, 0, 500), (1, 1, 1)]
)
def test_a_calls_own_cost_is_shared_among_its_images(a_call, an_image, most, monkeypatch):
    spent = []
    monkeypatch.setattr(stopwatch, "_ENOUGH_SECONDS", 0.3)
    monkeypatch.setattr(stopwatch, "time", SimpleNamespace(perf_counter=lambda: sum(spent)))
    each = stopwatch.seconds_each(lambda count: spent.append(a_call + an_image * count), most)
    assert each == pytest.approx(a_call / most + an_image)
    assert sum(spent) < 8 * (a_call + an_image) + 2


def given_cost(step):
    """Seconds for each step or image, on a machine of the tests' own."""
    network = {"tiny": 1, "small": 3, "resnet9": 12}.get(step.values.get("arch"), 1)
    each, size = {
        "fit generator": (0.03, 4000),
        "fit classifier": (0.01, 1000),
        "sample": (0.001, int(step.values.get("count", 0))),
        "label": (0.0002, 0),
        "train": (0.04 * network, int(step.values.get("steps", 5000))),
        "evaluate": (0.3, 1000),
    }.get(step.command, (0, 0))
    networks = ["tiny", "small", "resnet9"] if step.command == "train" else [32]
    return Cost(1, each, size, networks=networks)


def planner(*overrides, cost=given_cost):
    settings = Run(pipeline="folder", out="nowhere", set=["data=x", *overrides])
    return Planner(read_pipeline(settings), settings, cost)


def planned(seconds, *overrides, cost=given_cost):
    return plan_within(planner(*overrides, cost=cost), lambda: seconds)


def test_stages_side_by_side_are_timed_on_half_the_threads_and_counted_once(four_threads):
    threads = {}

    def cost(step):
        threads[step.name] = torch.get_num_threads()
        return replace(given_cost(step), size=0) if step.name == "baseline" else given_cost(step)

    (measured := planner(cost=cost)).measure({})
    stages = measured.plan({}).stages
    assert [threads[it] for it in ("generator", "model", "baseline-test")] == [4, 2, 2]
    assert stages["model"].seconds + stages["baseline"].seconds == pytest.approx(1 + 0.04 * 5000)
    assert stages["model-test"].seconds == stages["baseline-test"].seconds == (1 + 0.3 * 1000) / 2


def test_a_budget_is_filled_and_more_time_buys_larger_networks():
    plans = [planned(seconds) for seconds in (120, 900, 3600, 8000)]
    for plan, seconds in zip(plans, (120, 900, 3600, 8000), strict=True):
        assert 0.92 * seconds < plan.seconds <= seconds + 1
        assert plan.stages["model"] == plan.stages["baseline"]
    assert [it.choices["train"]["arch"] for it in plans] == ["tiny", "tiny", "small", "resnet9"]
    assert plans[0].stages["model-test"].size < plans[2].stages["model-test"].size == 1000
    assert planned(10**6).seconds < 10**5


@pytest.mark.parametrize(
    ("paper", "ink", "eps", "arch"),
    [
        (0, 250, 0.3, "strokes"),
        (0, 250, 0.1, "tiny"),
        (0, 130, 0.3, "tiny"),
        (255, 0, 0.3, "tiny"),
        (0, 250, 0.03, "tiny"),
        (0, [250, 90, 0], 0.03, "patches-silu"),
        (0, [250, 90, 0], 0.3, "tiny"),
    ],
)
def test_a_budget_knows_colour_and_light_strokes_on_black(paper, ink, eps, arch, tmp_path):
    inked = np.random.default_rng(0).random((60, 20, 20, 1)) < 0.2
    images = np.where(inked, ink, paper).astype(np.uint8)
    np.savez(tmp_path / "data.npz", image=images, label=np.arange(60) % 2)
    (tmp_path / "p.toml").write_text(
        f"[m]\ncommand = 'train'\nreal = '{tmp_path}/data.npz'\neps = {eps}"
    )
    steps = read_pipeline(Run(pipeline=str(tmp_path / "p.toml"), out=tmp_path / "run"))
    assert Rehearsal(steps, tmp_path).cost(steps["m"]).networks[0] == arch


def test_a_budget_starts_from_the_network_that_suits_the_data():
    def cost(step):
        given = given_cost(step)
        return replace(given, networks=["strokes"]) if step.command == "train" else given

    assert planned(900, cost=cost).choices["train"]["arch"] == "strokes"


def test_a_budget_holds_if_quick_needs_all_its_attacks():
    def cost(step):
        return replace(given_cost(step), sampled_seconds=1.2 * (step.command == "evaluate"))

    count, fallback = planned(3000, cost=cost).choices["evaluate"].values()
    assert 0.3 * count + 1.2 * 100 == pytest.approx(1.5 * fallback, rel=0.05)
    assert planned(10**6, cost=cost).choices["evaluate"] == {"count": 1000}
    assert planned(900).choices["evaluate"].keys() == {"count"}


def test_a_plan_counts_the_attacks_that_it_expects_unless_a_test_can_fall_back():
    def cost(step):
        return replace(given_cost(step), sampled_seconds=1.2, masks=True)

    for overrides, sample in [((), 1000), (["evaluate.fallback_count=280"], 100)]:
        (measured := planner(*overrides, cost=cost)).measure({})
        assert measured.plan({}).stages["model-test"].seconds == pytest.approx(301 + 1.2 * sample)


def test_a_budget_leaves_what_is_given_and_refuses_what_cannot_fit():
    plan = planned(900, "model.steps=700", "samples.count=1234")
    assert (plan.stages["baseline"].size, plan.stages["labels"].size) == (700, 1234)
    assert not {"train", "sample"} & set(plan.choices)
    assert planned(900, "model.arch=resnet9").choices["train"].keys() == {"steps"}
    with pytest.raises(Refused, match="needs at least 0:2"):
        planned(900, "model.steps=15000", "model.arch=tiny")


def test_a_run_keeps_its_budgets_choices_on_any_machine(tmp_path, monkeypatch):
    given = [each for each in SHORT if not each.startswith(("train.arch", "sample.count"))]
    settings = {"pipeline": "folder", "set": [*given, "train.attack_steps=1", "train.batch_size=4"]}
    with monkeypatch.context() as patch:
        patch.setattr(Rehearsal, "cost", lambda _, step: given_cost(step))
        proxygen.run(**settings, budget="200s", only="real", out=tmp_path)
    chosen = Folder.open(tmp_path).facts["budget"]["choices"]

    monkeypatch.delattr(Rehearsal, "cost")
    for stage, budget in [("generator", timedelta(seconds=200)), ("baseline", None)]:
        proxygen.run(**settings, budget=budget, only=stage, out=tmp_path)
    trained = Folder.open(tmp_path / "baseline").fingerprint
    assert {key: trained[key] for key in ("steps", "arch")} == chosen["train"]
    steps = read_pipeline(Run(**settings, out=tmp_path))
    assert steps["samples"]["count"] == chosen["sample"]["count"]
    assert steps["model"]["steps"] == trained["steps"]
    with pytest.raises(Refused, match="was sized for --budget 200s"):
        proxygen.run(**settings, budget="1h", out=tmp_path)


@pytest.mark.parametrize(
    ("typed", "seconds"), [("90s", 90), ("15m", 900), ("1.5H", 5400), (" 1h 30min", 5400)]
)
def test_a_budget_as_typed(typed, seconds):
    assert Run(pipeline="digits", out="o", budget=typed).budget.total_seconds() == seconds


@pytest.mark.parametrize("typed", ["15", "0m", "-1h", "1:30", "1,5h", "15ms"])
def test_an_unclear_budget_is_refused(typed):
    with pytest.raises(Refused, match="a time such as"):
        Run(pipeline="digits", out="o", budget=typed)


def test_a_plan_as_json(labellers, digits, tmp_path):
    (tmp_path / "p.toml").write_text(
        f"[c]\ncommand = 'certify'\nmodel = '{labellers[0]}'\ndata = '{digits}'\nsigma = 0.1\n"
        f"draws = 50\n[a]\ncommand = 'assess'\nproxy = '{digits}'\nreal = '{digits}'"
    )
    arguments = ["run", tmp_path / "p.toml", "--plan", "--json", "--out", tmp_path / "run"]
    command = Command(tmp_path / "log", *arguments)
    assert command.wait() == 0, command.err
    plan = json.loads(command.out)
    assert plan["seconds"] == plan["stages"]["c"]["seconds"] > 0 and "bytes" in plan
    assert plan["not_planned"] == ["a"]


def test_a_run_names_the_baseline_if_the_proxy_does_harm(digits, tmp_path):
    images, labels = zip(*proxygen.open_dataset(digits, "train"), strict=True)
    wrong = torch.utils.data.TensorDataset(torch.stack(images), (torch.tensor(labels) + 1) % 10)
    proxygen.import_data(source=wrong, out=tmp_path / "wrong")
    (tmp_path / "p.toml").write_text(f"""
        [model]
        command = 'train'
        real = '{digits}'
        synthetic = ['{tmp_path}/wrong']
        gamma = 0.5
        eps = 0.1
        steps = 30
        attack_steps = 1
        [baseline]
        like = 'model'
        synthetic = []
        [model-test]
        command = 'evaluate'
        model = '$model'
        data = '{digits}'
        attack = 'fgsm'
        [baseline-test]
        like = 'model-test'
        model = '$baseline'
    """)
    ran = proxygen.run(pipeline=tmp_path / "p.toml", set="eps=0.05", out=tmp_path / "run")
    assert ran.better_model == "baseline" and ran.comparison[0]["eps"] == 0.05
    assert str(ran).endswith(f"better model is {tmp_path}/run/baseline.")


def test_timing_ends_for_a_method_that_takes_no_step(digits, tmp_path):
    class Idle(proxygen.Method):
        name = "idle"

        def gradients(self, learner, batch):
            yield from ()

    setup = set_up(Train(real=digits, method="idle", steps=4, out=tmp_path))
    assert stopwatch.step_seconds(Loop(setup, setup.claim(Ranks()), Ranks())) == 0


@pytest.mark.parametrize(
    ("side", "eps", "on_all"), [(20, 0.1, True), (20, 0.03, False), (8, 0.125, False)]
)
def test_square_is_planned_on_all_images_where_it_may_find_some(side, eps, on_all, tmp_path):
    np.savez(tmp_path / "d.npz", image=random_pixels(60, side, side), label=np.arange(60) % 2)
    (tmp_path / "p.toml").write_text(
        f"data = '{tmp_path}/d.npz'\n[m]\ncommand = 'train'\nreal = '$data'\neps = {eps}\n"
        "[t]\ncommand = 'evaluate'\nmodel = '$m'\ndata = '$data'\nattack = 'quick'"
    )
    steps = read_pipeline(Run(pipeline=str(tmp_path / "p.toml"), out=tmp_path / "run"))
    *_, test = map(Rehearsal(steps, tmp_path).cost, steps.values())
    assert test.masks == on_all and test.sampled_seconds > 0
