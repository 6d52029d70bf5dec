"""Each method against a plain statement of its equations, in loss and in gradient."""

import copy
from dataclasses import replace

import pytest
import torch
from support import outputs, read_tables
from torch.nn import functional as F

import proxygen
from proxygen.attacks.threat import Threat
from proxygen.backend import Backend
from proxygen.classifiers.trained import new_classifier
from proxygen.errors import Refused
from proxygen.methods.batch import Batch
from proxygen.methods.method import Learner
from proxygen.methods.pgd import PGD
from proxygen.methods.registry import load_method
from proxygen.ranks import Ranks
from proxygen.settings.training import METHODS, Train
from proxygen.store.classes import Classes
from proxygen.store.records import Shape
from proxygen.training.defaults import with_threat_defaults
from proxygen.training.step import Step

EPS, STEPS, N, CLASSES = 0.1, 4, 8, 4
# Four real images with γ = 0.3, and four synthetic ones.
WEIGHTS = torch.tensor([0.3 / 4] * 4 + [0.7 / 4] * 4)


def network(seed):
    torch.manual_seed(seed)
    model = new_classifier("small-silu", Shape(1, 6, 6), Classes(CLASSES), None)
    with torch.no_grad():
        for weight in model.parameters():
            weight *= 3 if weight.ndim > 1 else 0
    return model


class Case:
    """A network, a batch, and the random numbers that a method will draw, in order."""

    def __init__(self, seed=1):
        self.f, self.source = network(0), network(1).requires_grad_(False)
        self.x = torch.rand(N, 1, 6, 6)
        self.y = self.f(self.x).argmax(1)
        self.y[0] = self.f(self.x)[0].argmin()
        self.seed, self.generator = seed, torch.Generator().manual_seed(seed)

    def uniform(self, *shape):
        return torch.rand(N, *shape, generator=self.generator)

    def normal(self):
        return torch.randn(N, 1, 6, 6, generator=self.generator)

    def random_start(self, eps=EPS):
        return (self.x + eps * (2 * self.uniform(1, 6, 6) - 1)).clamp(0, 1)

    def ce(self, x):
        return F.cross_entropy(self.f(x), self.y, reduction="none")

    def grad(self, x, loss=None, graph=False):
        x = x.detach().requires_grad_()
        return torch.autograd.grad((loss or self.ce)(x).sum(), x, create_graph=graph)[0]

    def step(self, x, length, loss=None, eps=EPS):
        moved = x + length * self.grad(x, loss).sign()
        return torch.clamp(moved, self.x - eps, self.x + eps).clamp(0, 1)

    def pgd(self, start=None, loss=None, steps=STEPS, eps=EPS):
        x = self.random_start(eps) if start is None else start
        for _ in range(steps):
            x = self.step(x, 2.5 * eps / steps, loss, eps)
        return x

    def fgsm(self, loss=None):
        return self.step(self.x, EPS, loss)

    def fgsm_on_prediction(self, f):
        guess = f(self.x).argmax(1)
        return self.fgsm(lambda x: F.cross_entropy(f(x), guess))

    def run(self, name, options=None, state=None, progress=1.0, **settings):
        """The method's losses and gradients at each of its steps, with no update between them."""
        model = copy.deepcopy(self.f)
        learner = Learner(model, Backend(torch.device("cpu")), Threat("linf", EPS))
        learner.full_attack_steps = STEPS
        learner.sources = [self.source]
        vars(learner).update(settings)
        learner.set_progress(progress, step=0)
        learner.real_count, learner.batch_size = 6, N
        method = load_method(name, options or {})
        method.start(learner)
        learner.state |= {key: value.clone() for key, value in (state or {}).items()}
        rows = torch.tensor([5, 0, 2, 3, -1, -1, -1, -1])
        generator = torch.Generator().manual_seed(self.seed)
        steps = []
        for loss in method.gradients(
            learner, Batch(self.x, self.y, WEIGHTS, rows, N, generator, Ranks())
        ):
            steps.append((loss, [weight.grad.clone() for weight in model.parameters()]))
            model.zero_grad()
        self.state, self.model = learner.state, model
        return steps

    def check(self, step, expected):
        loss, gradients = step
        torch.testing.assert_close(loss, expected.detach(), rtol=1e-4, atol=1e-5)
        for mine, theirs in zip(
            gradients, torch.autograd.grad(expected, self.f.parameters()), strict=True
        ):
            assert (mine - theirs).norm() <= 2e-4 * theirs.norm()


def mean(losses):
    return 0.3 * losses[:4].mean() + 0.7 * losses[4:].mean()


def kl(p_logits, q_logits):
    return F.kl_div(q_logits.log_softmax(1), p_logits.softmax(1), reduction="none").sum(1)


def trades(c):
    clean = c.f(c.x)
    x = c.pgd(c.x + 0.001 * c.normal(), lambda x: kl(clean.detach(), c.f(x)))
    return mean(c.ce(c.x) + 6 * kl(clean, c.f(x)))


def mart(c):
    x, own = c.pgd(), F.one_hot(c.y, CLASSES)
    rival = (c.f(x).softmax(1) * (1 - own)).amax(1)
    doubt = 1 - (c.f(c.x).softmax(1) * own).sum(1)
    return mean(c.ce(x) - (1 - rival).log() + 5 * doubt * kl(c.f(c.x), c.f(x)))


def gradalign(c):
    first, second = c.grad(c.x).flatten(1), c.grad(c.random_start(), graph=True).flatten(1)
    cosine = (first * second).sum(1) / first.norm(dim=1) / second.norm(dim=1)
    return mean(c.ce(c.fgsm()) + 0.2 * (1 - cosine))


def curvature(c):
    x = c.fgsm()
    change = c.grad(x, graph=True) - c.grad(c.x, graph=True)
    return mean(c.ce(x) + 0.2 * change.square().sum((1, 2, 3)).sqrt())


def inner_interval(c):
    start = c.random_start()
    end, chosen = c.step(start, 1.25 * EPS), []
    for i in range(N):
        x, delta = c.x[i], end[i] - c.x[i]
        tried = [(start[i], x), (x + delta / 3,) * 2, (x + 2 * delta / 3,) * 2]
        wrong = [used for tested, used in tried if c.f(tested[None]).argmax() != c.y[i]]
        chosen.append([*wrong, end[i]][0])
    assert (
        len({round(float((each - x).abs().max()), 4) for each, x in zip(chosen, c.x, strict=True)})
        > 2
    )
    return mean(c.ce(torch.stack(chosen)))


def yopo(c):
    """As the authors do it, with real steps through the first layer."""
    first, rest = c.f.network[0], c.f.network[1:]
    x, total = c.random_start(), 0
    for _ in range(5):
        hidden = first((x - 0.5) / 0.25)
        loss = mean(F.cross_entropy(rest(hidden), c.y, reduction="none"))
        (costate,) = torch.autograd.grad(loss, hidden, retain_graph=True)
        total = total + loss / 5
        for _ in range(3):
            x = c.step(x, EPS / 4, lambda x, p=costate: p * first((x - 0.5) / 0.25))
    return total


def sat_r1(c):
    x = c.fgsm()
    return mean(c.ce(x)) + 0.2 * (c.f(x) - c.f(c.pgd(c.x, steps=3)))[0].square().sum()


def sat_r2(c):
    x, other = c.fgsm(), c.step((c.x + EPS / 4 * c.normal().sign()).clamp(0, 1), EPS)
    return mean(c.ce(x) + 25 * (c.f(x) - c.f(other)).square().sum(1))


def sat_r3(c):
    excess = (c.ce(c.step(c.x, EPS / 4)) - 0.6 * c.ce(c.fgsm())).clamp_min(0)
    assert excess.any()
    return mean(c.ce(c.fgsm()) + excess)


EQUATIONS = {
    "natural": lambda c: mean(c.ce(c.x)),
    "pgd": lambda c: mean(c.ce(c.pgd())),
    "fgsm": lambda c: mean(c.ce(c.x) / 2 + c.ce(c.fgsm()) / 2),
    "fast": lambda c: mean(c.ce(c.step(c.random_start(), 1.25 * EPS))),
    "nfgsm": lambda c: mean(c.ce(c.step(c.random_start(2 * EPS), EPS, eps=1))),
    "smoothing": lambda c: mean(c.ce(c.x + 0.25 * c.normal())),
    "trades": trades,
    "mart": mart,
    "gradalign": gradalign,
    "curvature": curvature,
    "inner-interval": inner_interval,
    "yopo": yopo,
    "sat r1": sat_r1,
    "sat r2": sat_r2,
    "sat r3": sat_r3,
}


@pytest.mark.parametrize("name", EQUATIONS)
def test_loss_and_gradient(name):
    case, (method, *regulariser) = Case(), name.split()
    (step,) = case.run(method, {"regulariser": regulariser[0]} if regulariser else {})
    case.check(step, EQUATIONS[name](case))


@pytest.mark.parametrize("seed", [0, 1])
def test_ensemble_attacks_the_live_model_or_a_frozen_one(seed):
    c = Case(seed)
    x = c.fgsm_on_prediction([c.f, c.source][seed])
    c.check(c.run("ensemble")[0], mean(c.ce(c.x) / 2 + c.ce(x) / 2))


@pytest.mark.parametrize(("seed", "eps"), [(1, 8 / 255), (2, 8 / 255), (3, EPS)])
def test_liet_starts_from_its_classs_pattern(seed, eps):
    c = Case(seed)

    def smoothed(x, y, draws):
        own = F.one_hot(y, CLASSES)
        rest = draws * (1 - own)
        targets = 0.4 * own + 0.6 * rest / rest.sum(1, keepdim=True)
        return F.cross_entropy(c.f(x), targets, reduction="none")

    draws, grey = torch.rand(4, 4, generator=c.generator), torch.full((CLASSES, 1, 6, 6), 0.5)
    patterns = eps * c.grad(grey, lambda x: smoothed(x, torch.arange(CLASSES), draws)).sign()
    noise = (2 * c.uniform(1, 6, 6) - 1) * (2 * eps if eps == EPS else eps)
    share, coin = torch.rand(2, generator=c.generator)
    delta = torch.where(c.uniform(1, 6, 6) < 0.1 + 0.4 * share, noise, patterns[c.y])
    start, draws = (c.x + (delta if coin < 0.5 else -delta)).clamp(0, 1), c.uniform(CLASSES)
    x = c.step(start, eps, lambda x: smoothed(x, c.y, draws), eps=1 if eps == EPS else eps)
    middle = ((c.f(start).softmax(1) + c.f(x).softmax(1)) / 2).log()
    js = (kl(c.f(start), middle) + kl(c.f(x), middle)) / 2
    (step,) = c.run("liet", progress=0.5, full_threat=Threat("linf", eps))
    c.check(step, mean(smoothed(x, c.y, c.uniform(CLASSES)) + 50 * js))


@pytest.mark.parametrize("among", [1, 2, 3, 4, 9])
def test_hardest_learns_from_one_image_of_each_group_with_the_weight_of_all(among):
    c = Case()

    def odds(x):
        return torch.logit(-torch.expm1(-c.ce(x).double()))

    start = c.random_start()
    x = c.step(start, 2 * EPS)
    hardness = odds(start) + (c.grad(start, odds) * (x - start)).sum((1, 2, 3))
    for length in (1, 2 / 3, 1 / 2):
        x = c.step(x, length * EPS)
    groups = torch.arange(N).split(among)
    expected = sum(WEIGHTS[rows].sum() * c.ce(x)[rows[hardness[rows].argmax()]] for rows in groups)
    c.check(c.run("hardest", {"among": among})[0], expected)


def test_trades_can_take_the_examples_of_pgd():
    c = Case()
    (step,) = c.run("trades", {"pgd_attack": True})
    c.check(step, mean(c.ce(c.x) + 6 * kl(c.f(c.x), c.f(c.pgd()))))


def test_awp_takes_the_gradient_uphill_of_the_weights():
    c = Case()
    x, (step,) = c.pgd(), c.run("pgd", awp=0.05)
    torch.testing.assert_close(c.model.state_dict(), c.f.state_dict(), rtol=0, atol=0)
    matrices, plain = [each for each in c.f.parameters() if each.ndim > 1], mean(c.ce(x))
    for weight, gradient in zip(matrices, torch.autograd.grad(plain, matrices), strict=True):
        weight.data += 0.05 * weight.norm() * gradient / gradient.norm()
    assert step[0] > plain
    c.check(step, mean(c.ce(x)))


def test_awp_counts_a_batch_once_and_needs_a_loss(digits, tmp_path):
    settings = {"real": digits, "arch": "wrn-10-1", "steps": 1, "batch_size": 8, "average": 0}
    settings |= {"attack_steps": 1, "validation_count": 2}
    variances = []
    for awp in (None, 1e-7):
        proxygen.train(**settings, awp=awp, precision="float32", out=tmp_path / str(awp))
        variances.append(dict(proxygen.load_classifier(tmp_path / str(awp)).named_buffers()))
    torch.testing.assert_close(*variances, atol=1e-4, rtol=1e-3)
    with pytest.raises(Refused, match="cannot wrap --method free"):
        proxygen.train(**settings, awp=0.005, method="free", out=tmp_path / "free")


@pytest.mark.parametrize(("progress", "steps"), [(0.01, 1), (0.3, 3), (0.9, 4)])
def test_attack_steps_warm_up(progress, steps):
    c = Case()
    x = c.step(c.random_start(), EPS) if steps == 1 else c.pgd(steps=steps)
    c.check(c.run("pgd", progress=progress, attack_warmup=0.5)[0], mean(c.ce(x)))


@pytest.mark.parametrize(
    ("given", "steps"),
    [
        ({"eps": "8/255"}, 4),
        ({"eps": 0.1}, 4),
        ({"eps": 0.2}, 8),
        ({"eps": 0.3}, 10),
        ({"eps": "8/255", "arch": "patches-silu"}, 2),
        ({"eps": 0.1, "arch": "patches-silu"}, 4),
        ({"eps": 0.3, "arch": "strokes"}, 3),
        ({"eps": 0.4, "arch": "strokes"}, 10),
        ({"eps": 2.0, "norm": "l2"}, 6),
        ({"eps": 0.3, "attack_steps": 2}, 2),
        ({"eps": 0.1, "cheap_attack": False}, 10),
    ],
)
def test_a_cheap_attack_keeps_its_steps_where_eps_is_large(given, steps):
    settings = Train(**{"real": "digits", "out": "o", "cheap_attack": True} | given)
    assert with_threat_defaults(settings, Shape(1, 28, 28), PGD()).attack_steps == steps


def test_free_replays_and_carries_its_perturbation():
    c = Case()
    delta = EPS * torch.rand(N, 1, 6, 6)
    steps = c.run("free", state={"delta": delta})
    assert len(steps) == 8
    for step in steps:
        x = (c.x + delta).clamp(0, 1)
        c.check(step, mean(c.ce(x)))
        delta = (delta + EPS * c.grad(x).sign()).clamp(-EPS, EPS)
    torch.testing.assert_close(c.state["delta"], delta)


def test_curriculum_mixes_strengths():
    c = Case()
    attacked = [c.x]
    for _ in range(3):
        attacked.append(c.step(attacked[-1], EPS / 4))
    x = torch.stack([attacked[i % 4][i] for i in range(N)])
    c.check(c.run("curriculum", state={"strength": torch.tensor(3)})[0], mean(c.ce(x)))


def test_curriculum_strengthens_when_validation_stalls():
    learner = Learner(network(0), Backend(torch.device("cpu")))
    method, strengths = load_method("curriculum", {"max_strength": 2}), []
    method.start(learner)
    for accuracy in [0.1, 0.2, 0.2, 0.3, 0.25, 0.1]:
        method.validated(learner, accuracy)
        strengths.append(int(learner.state["strength"]))
    assert strengths == [0, 0, 1, 1, 2, 2]


def test_adaptive_eps_moves_each_radius():
    c = Case()
    table = torch.tensor([0.05, 1.0, 0.3, 2.0, 1.0, 0.6])
    before = EPS * torch.cat([table[[5, 0, 2, 3]], table.mean().repeat(4)]).view(N, 1, 1, 1)
    probe = EPS * 1.9 / 8

    def right(x):
        return (c.f(x).argmax(1) == c.y).view(N, 1, 1, 1)

    bears, bears_more = right(c.pgd(eps=before)), right(c.pgd(eps=before + probe))
    choice = torch.where(
        bears_more, before + probe, torch.where(bears, before, (before - probe).relu())
    )
    assert bears_more.any() and not bears.all()
    after = 0.9 * before + 0.1 * choice * right(c.x)
    (step,) = c.run("adaptive-eps", state={"radii": table})
    c.check(step, mean(c.ce(c.pgd(eps=after * right(c.x)))))
    table[[5, 0, 2, 3]] = after.flatten()[:4] / EPS
    torch.testing.assert_close(c.state["radii"], table)


def test_dropout_schedule_fades():
    c = Case()

    def dropped(x):
        x = (x - 0.5) / 0.25
        for layer in c.f.network:
            x = layer(x)
            if isinstance(layer, torch.nn.SiLU):
                mask = c.uniform(x.shape[1]) < 0.7
                x = x * mask.view(*mask.shape, *[1] * (x.ndim - 2)) / 0.7
        return F.cross_entropy(x, c.y, reduction="none")

    c.check(c.run("dropout-schedule", progress=0.2)[0], mean(dropped(c.fgsm(dropped))))
    c.check(c.run("dropout-schedule", progress=0.5)[0], mean(c.ce(c.fgsm())))


def test_atda_adapts_and_moves_its_centres():
    c = Case()
    centres, x = torch.randn(CLASSES, CLASSES), c.fgsm_on_prediction(c.f)
    clean, attacked = c.f(c.x), c.f(x)
    coral = ((N - 1) * (clean.T.cov() - attacked.T.cov())).abs().mean()
    mmd = (clean.mean(0) - attacked.mean(0)).abs().mean()

    def margin(z, y):
        distance = (z - centres).abs().sum(1)
        return sum(F.softplus(distance[y] - distance[j]) for j in range(CLASSES) if j != y) / 3

    margins = torch.stack(
        [(margin(clean[i], c.y[i]) + margin(attacked[i], c.y[i])) / 2 for i in range(N)]
    )
    (step,) = c.run("atda", state={"centres": centres})
    c.check(step, mean(c.ce(c.x) + c.ce(x)) + (coral + mmd + mean(margins)) / 3)
    for j in range(CLASSES):
        members = torch.cat([clean[c.y == j], attacked[c.y == j]]).detach()
        moved = centres[j] - 0.1 * (centres[j] - members).sum(0) / (1 + len(members))
        torch.testing.assert_close(c.state["centres"][j], moved)


def test_eps_warms_up():
    learner = Learner(network(0), Backend(torch.device("cpu")), Threat("l2", 2.0), eps_warmup=0.5)
    assert [replace(learner, progress=p).threat.eps for p in (0.125, 0.5, 1)] == [0.5, 2, 2]


@pytest.mark.parametrize("name", METHODS)
def test_resumes_exactly(name, tmp_path, digits, proxy, labellers, monkeypatch):
    settings = {"real": digits, "synthetic": proxy, "gamma": 0.3, "method": name, "eps": 0.1}
    settings |= {"steps": 24, "batch_size": 16, "attack_steps": 2, "eps_warmup": 0.5}
    settings |= {"validate_every": 4, "validation_count": 8, "checkpoint_every": 16}
    settings["frozen"] = labellers if name == "ensemble" else []
    proxygen.train(**settings, out=tmp_path / "straight")

    with monkeypatch.context() as patch:
        learn = Step.__call__
        patch.setattr(
            Step, "__call__", lambda loop, b: learn(loop, b) if loop.state.step < 16 else 1 / 0
        )
        with pytest.raises(ZeroDivisionError):
            proxygen.train(**settings, out=tmp_path / "resumed")
    assert proxygen.train(**settings, out=tmp_path / "resumed").first_step == 16
    assert outputs(tmp_path / "resumed") == outputs(tmp_path / "straight")


@pytest.mark.parametrize("name", METHODS)
def test_l2_works_with_batchnorm_or_is_refused(name, tmp_path, digits, labellers):
    settings = {"real": digits, "method": name, "norm": "l2", "arch": "wrn-10-1", "steps": 2}
    settings |= {"batch_size": 8, "validation_count": 4, "out": tmp_path}
    settings["frozen"] = labellers if name == "ensemble" else []
    if name in ("sat", "yopo", "nfgsm", "liet"):
        with pytest.raises(Refused, match="L∞ only"):
            proxygen.train(**settings)
    else:
        assert 0 < proxygen.train(**settings).last["loss"] < 100


OWN_METHOD = """
import proxygen

class Forgetful(proxygen.Method):
    'Learns for a while, then is taught wrong labels.'

    name = "forgetful"
    turn: float = proxygen.setting("When it turns.", default=1.0)

    def gradients(self, learner, batch):
        labels = batch.labels if learner.progress <= self.turn else (batch.labels + 1) % 10
        yield batch.backward(learner.cross_entropy(learner(learner.pgd(batch)), labels))
"""


def test_a_users_method_and_its_collapse(tmp_path, digits, caplog):
    (tmp_path / "mine.py").write_text(OWN_METHOD)
    result = proxygen.train(
        real=digits,
        method=f"{tmp_path}/mine.py:Forgetful",
        option=["turn=0.5"],
        steps=120,
        attack_steps=1,
        validate_every=20,
        out=tmp_path / "model",
    )
    assert result.collapsed and "collapsed" in caplog.text
    assert result.best["step"] <= 60 and result.last["robust_accuracy"] < 0.2

    def accuracy(model):
        proxygen.evaluate(
            model=model, data=digits, attack="pgd", count=100, out=tmp_path / model.stem / "x"
        )
        return read_tables(tmp_path / model.stem / "x")["broken_by"].count(None) / 100

    assert accuracy(tmp_path / "model") > 0.7
    assert accuracy(tmp_path / "model" / "last.safetensors") < 0.2


def test_a_method_may_take_any_number_of_steps_a_batch(tmp_path, digits, monkeypatch):
    class Uneven(proxygen.Method):
        name = "uneven"

        def gradients(self, learner, batch):
            for _ in range(1 + batch.choose(3)):
                yield batch.backward(learner.loss(batch.images, batch))

    settings = {"real": digits, "method": "uneven", "steps": 21, "checkpoint_every": 5}
    assert proxygen.train(**settings, out=tmp_path / "straight").last["step"] == 21
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        take = Step.__call__
        patch.setattr(Step, "__call__", lambda s, b: take(s, b) if s.state.step < 12 else 1 / 0)
        proxygen.train(**settings, out=tmp_path / "resumed")
    assert proxygen.train(**settings, out=tmp_path / "resumed").first_step >= 10
    assert outputs(tmp_path / "resumed") == outputs(tmp_path / "straight")


def test_unknown_names_are_refused():
    with pytest.raises(Refused, match="Did you mean 'trades'"):
        load_method("trade", {})
    with pytest.raises(Refused, match="Did you mean 'beta'"):
        load_method("trades", {"bta": 1})
