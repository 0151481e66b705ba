import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch.testing import assert_close

from orderless.influence import ConvergenceWarning, fit_dual
from orderless.influence.solver import coordinates, newton


@pytest.fixture(autouse=True, params=["rotated", "in place"])
def either_coordinates(request, monkeypatch):
    if request.param == "in place":  # as for thousands of descriptors
        monkeypatch.setattr(coordinates, "_is_rotated", lambda *_: False)
        monkeypatch.setattr(coordinates, "TOP_AXES", 4)


def problem(count, size, classes, length=1.0):
    """Like pooled descriptors, these share a large common part."""
    labels = torch.arange(count) % classes
    z = 3 + 0.5 * torch.randn(classes, size)[labels] + torch.randn(count, size)
    return length * torch.nn.functional.normalize(z), labels


@pytest.mark.parametrize("l2", [1e-2, 1e-4, 1e-7])
@pytest.mark.parametrize("shape", [(40, 100, 4), (40, 100, 2), (200, 6, 3), (200, 6, 2)], ids=str)
def test_it_agrees_with_scikit_learn(shape, l2, device):
    z, labels = problem(*shape)
    dual = fit_dual(z.to(device), labels, l2=l2)
    c = (2 if shape[2] == 2 else 1) / (l2 * len(z))
    theirs = LogisticRegression(C=c, solver="newton-cholesky", tol=1e-13, max_iter=1000)
    theirs.fit(z.double().numpy(), labels.numpy())
    new = problem(*shape)[0]
    expected = torch.from_numpy(theirs.predict_log_proba(new.double().numpy()))
    assert dual.converged
    assert_close(dual.logits(new.to(device)).log_softmax(1).cpu(), expected, atol=1e-3, rtol=1e-3)
    assert_close(dual.weight, dual.beta.T @ z.double().to(device))


@pytest.mark.parametrize("shape", [(60, 100, 5), (300, 10, 5)], ids=str)
def test_long_descriptors_and_contradictory_copies_converge(shape):
    z, labels = problem(*shape, length=30)
    z[1] = z[0]
    assert fit_dual(z, labels, l2=1e-6).converged


def test_an_unfinished_fit_warns(monkeypatch):
    monkeypatch.setattr(newton, "MAX_STEPS", 1)
    with pytest.warns(ConvergenceWarning, match="not converged at l2=1e-07"):
        assert not fit_dual(*problem(40, 100, 4), l2=1e-7).converged


def test_cross_validation_regularises_noise_more_and_ignores_units():
    z, labels = problem(90, 60, 3)
    state = torch.get_rng_state()
    chosen = fit_dual(z, labels).l2
    assert torch.equal(state, torch.get_rng_state())
    assert fit_dual(z, labels[torch.randperm(90)]).l2 >= 100 * chosen
    assert fit_dual(10 * z, labels).l2 == pytest.approx(100 * chosen)


def test_among_replaces_the_range_in_any_order():
    z, labels = problem(90, 60, 3)
    usual = fit_dual(z, labels).l2
    assert fit_dual(z, labels, among=[2 * usual, 30, 3]).l2 == 2 * usual
    assert fit_dual(z, labels[torch.randperm(90)], among=[3e-7, 3]).l2 == 3
    for bad in ([], [1e-3, 0]):
        with pytest.raises(ValueError, match="must list positive numbers"):
            fit_dual(z, labels, among=bad)


@pytest.mark.parametrize("labels", [[0, 1], [0, 0, 0, 1], [0, 0, 1, 1, 2]])
def test_tiny_classes(labels):
    z, labels = torch.eye(len(labels)), torch.tensor(labels)
    assert torch.equal(fit_dual(z, labels, l2=1e-4).logits(z).argmax(1), labels)
    assert fit_dual(z, labels).converged


def test_identical_descriptors_give_the_class_frequencies():
    dual = fit_dual(torch.ones(4, 3), torch.tensor([0, 0, 0, 1]))
    assert dual.logits(torch.ones(1, 3)).softmax(1)[0].tolist() == pytest.approx(
        [0.75, 0.25], abs=1e-4
    )


@pytest.mark.parametrize(
    ("value", "labels", "l2", "message"),
    [
        (1.0, [1, 1], None, "at least two classes"),
        (1.0, [0, 2], None, r"no training example, such as \[1\]"),
        (1.0, [0, -1], None, "found -1"),
        (1.0, [0, 1], 0, "l2=0"),
        (torch.nan, [0, 1], None, "NaN"),
    ],
)
def test_bad_input_is_named(value, labels, l2, message):
    with pytest.raises(ValueError, match=message):
        fit_dual(torch.full((2, 3), value), torch.tensor(labels), l2=l2)
