"""Each script in `examples/`, at a small size."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from support import run_ranks, run_script

import nbtrace as nt

EXAMPLES = Path(__file__).parent.parent / "examples"


def run_example(name, *arguments, **options):
    return run_script(EXAMPLES / name, *arguments, **options)


def figures(pattern, output):
    return np.array(re.findall(pattern.replace("#", r"(-?[\d.]+(?:e-?\d+)?)"), output), float)


def run_main(name, *arguments):
    """How it exits."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as exit:
        patch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return exit.value.code


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", sorted({x.name for x in EXAMPLES.glob("*.py")} - {"data_parallel.py"})
)
def test_each_has_help_and_names_a_bad_flag(name, capsys):
    assert run_main(name, "--help") == 0 and "usage:" in capsys.readouterr().out
    assert run_main(name, "--bad") == 2 and "--bad" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flag", "value"),
    [
        ("gpt2.py", "--train", "no such file"),
        ("gpt2.py", "--model", "."),
        ("fit_ode.py", "--noise", "-1"),
        ("fit_ode.py", "--plot", "no/such/folder.png"),
        ("topology.py", "--volume", "2"),
        ("wave_inversion.py", "--size", "0"),
    ],
)
def test_a_bad_value_gets_a_message(name, flag, value, capsys):
    assert run_main(name, flag, value) == 2
    assert re.search(f"error: .*({flag}|{re.escape(value)})", capsys.readouterr().err)


def test_the_digits_example_learns():
    assert float(re.search(r"test accuracy: ([\d.]+)%", run_example("train_digits.py"))[1]) >= 95


def test_the_inspection_example_shows_each_level():
    output = run_example("inspect_passes.py")
    assert all(word in output for word in ("graph ", "+++ simplify", "fused", "lanes=", "define "))


def test_the_partial_trace_example_trains_alike_in_all_three_ways():
    output = run_example("partial_trace_model.py")
    curves = np.array(
        [line.split()[2:] for line in output.splitlines() if " losses " in line], float
    )
    assert curves.shape[0] == 3 and curves[0, -1] < curves[0, 0] / 4
    np.testing.assert_allclose(curves[1:], curves[[0, 0]], rtol=1e-4)
    assert "bool[128, 64]" in output  # the dropout mask is kept, and not the draw


def test_the_gradient_penalty_example_brings_the_slope_to_one():
    slopes = re.findall(r"slope ([\d.]+)", run_example("gradient_penalty.py"))
    assert abs(float(slopes[-1]) - 1) < 0.15 < abs(float(slopes[0]) - 1)


def test_the_own_pass_keeps_what_rounding_would_lose():
    output = run_example("own_pass.py")
    assert "+  %2: f64[1000] = log1p %rates" in output
    assert output.endswith("as written: 0\nwith the pass: 1e-17")


def test_the_sampler_agrees_with_the_laplace_approximation(tmp_path):
    from sklearn.linear_model import LogisticRegression

    output = run_example("hamiltonian_monte_carlo.py", "--draws=3000", cwd=tmp_path)
    rng = np.random.default_rng(0)
    x = np.column_stack([np.ones(1000), rng.standard_normal((1000, 3))])
    y = rng.logistic(size=1000) < x @ figures("truly #", output)
    fit = LogisticRegression(C=100, fit_intercept=False).fit(x, y)
    curvature = x.T * fit.predict_proba(x).prod(axis=1) @ x
    means, spreads = figures(r"# \+- #", output).T
    np.testing.assert_allclose(means, fit.coef_[0], atol=0.02)
    np.testing.assert_allclose(spreads, np.sqrt(np.diag(np.linalg.inv(curvature))), rtol=0.15)
    assert (tmp_path / "posterior.png").exists()


def test_the_ode_fit_recovers_the_parameters_from_exact_counts(tmp_path):
    output = run_example("fit_ode.py", "--noise=0", cwd=tmp_path)
    found, _, truth = figures(r"# \+- #, truly #", output).T
    assert len(found) == 6
    np.testing.assert_allclose(found, truth, rtol=1e-4)


def test_the_ode_fit_has_the_standard_errors_of_curve_fit(tmp_path):
    from scipy.optimize import curve_fit

    own = runpy.run_path(str(EXAMPLES / "fit_ode.py"))

    def model(years, *p):
        return np.log(own["simulate"](p, years)).ravel()

    observed = model(own["YEARS"], *own["TRUTH"]) + np.random.default_rng(0).normal(0, 0.1, 42)
    best, covariance = curve_fit(model, own["YEARS"], observed, own["TRUTH"])
    found, errors = figures(r"# \+- #", run_example("fit_ode.py", cwd=tmp_path)).T
    np.testing.assert_allclose(found, best, rtol=1e-3)
    np.testing.assert_allclose(errors, np.sqrt(np.diag(covariance)), rtol=1e-2)


def test_the_topology_grows_stiffer_at_one_volume(tmp_path):
    output = run_example("topology.py", "--height=16", "--steps=30", cwd=tmp_path)
    compliances, volumes = figures("compliance #, volume #", output).T
    assert compliances[-1] < compliances[0] / 3 and (volumes == 0.4).all()
    # A solid beam bends by 4 (L / h) ** 3, and by a quarter more for its shear.
    assert compliances[0] * 0.4**3 == pytest.approx(1.25 * 4 * 2**3, rel=0.05)
    assert (tmp_path / "topology.png").exists()


def test_the_wave_inversion_finds_the_body_within_its_budget(tmp_path):
    output = run_example("wave_inversion.py", "--size=32", "--budget=0.7", cwd=tmp_path)
    without, within = figures("# MB", output)
    assert within <= 0.7 < without / 2 and figures("left: #%", output) < 25


def test_the_phase_is_retrieved(tmp_path):
    output = run_example("phase_retrieval.py", "--size=32", cwd=tmp_path)
    spread, error = figures("# rad", output)
    assert error < 1e-3 * spread and (tmp_path / "phase_retrieval.png").exists()


def test_data_parallel_training_is_the_same_on_one_rank_and_on_two():
    outputs = (run_ranks(n, EXAMPLES / "data_parallel.py", "--steps=300") for n in (1, 2))
    alone, shared = (figures("# at first, # at last", output)[0] for output in outputs)
    np.testing.assert_allclose(shared, alone, rtol=1e-4)
    assert alone[1] < alone[0] / 4


@pytest.fixture(scope="module")
def gpt2():
    return runpy.run_path(str(EXAMPLES / "gpt2.py"))


def test_distilgpt2_has_the_logits_and_gradients_of_transformers(gpt2):
    import torch
    from transformers import GPT2LMHeadModel

    params, config, tokeniser = gpt2["load"](gpt2["DEFAULT_MODEL"])
    text = "A compiler turns one program into another, which does the same thing in less time."
    tokens = np.array(tokeniser.encode(text).ids[:16]).reshape(2, 8)
    model = GPT2LMHeadModel.from_pretrained(gpt2["DEFAULT_MODEL"]).eval()
    theirs = model(torch.from_numpy(tokens), labels=torch.from_numpy(tokens))
    theirs.loss.backward()

    @nt.trace
    def ours(params, tokens, targets):
        logits = gpt2["logits"](params, tokens, config)
        return logits, nt.value_and_grad(gpt2["loss"])(params, tokens, targets, config)

    logits, (value, gradients) = ours(params, tokens[:, :-1], tokens[:, 1:])
    np.testing.assert_allclose(logits, theirs.logits[:, :-1].detach(), rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(value, theirs.loss.item(), rtol=1e-5)
    truth = {name: p.grad.numpy() for name, p in model.transformer.named_parameters()}
    assert gradients.keys() == truth.keys()
    for name, true in truth.items():
        assert np.abs(gradients[name] - true).max() < 1e-3 * np.abs(true).max(), name


def test_a_small_gpt2_in_a_folder_learns_a_text_and_recites_it(tmp_path):
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel

    words = "one two three four five six seven eight nine ten".split()  # noqa: SIM905
    tokeniser = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}))
    tokeniser.pre_tokenizer = pre_tokenizers.Whitespace()
    tokeniser.save(str(tmp_path / "tokenizer.json"))
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=10, n_positions=8, n_embd=16, n_layer=1, n_head=2)
    GPT2LMHeadModel(config).save_pretrained(tmp_path)
    (tmp_path / "text").write_text(" ".join(words * 5))
    arguments = "--model=. --train=text --length=8 --rate=0.01 --steps=100 --top=1 --tokens=12"
    output = run_example("gpt2.py", *arguments.split(), "--prompt=three four", cwd=tmp_path)
    assert output.endswith(" ".join((words * 2)[2:16]))
