"""The report on a Predictive, and its draws a batch at a time."""

import copy
import logging

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import MIB, assert_close, codes, f32, line_of, recommended, use_device, xla_memory
from numpyro.contrib.control_flow import scan
from numpyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, autoguide

import jaxmem
from jaxmem._src.numpyro.draws import folder
from jaxmem._src.numpyro.prediction import storing
from jaxmem.numpyro import inspect, shrink

KEY = jax.random.key(3)
X = jnp.linspace(-1, 1, 256).reshape(4, 64)
slow = pytest.mark.slow


def network(x):
    """64 KiB of weights in each draw, for 16 bytes of results."""
    w = numpyro.sample("w", dist.Normal().expand([64, 256]).to_event())
    numpyro.sample("y", dist.Normal(jnp.tanh(x @ w).mean(-1), 0.1))


def guide(x):
    numpyro.sample("w", dist.Normal(numpyro.param("loc"), 0.1).to_event())


def line(x):
    mean = numpyro.deterministic("mean", numpyro.sample("a", dist.Normal()) * x)
    numpyro.sample("y", dist.Normal(mean))


def weights(*batch_shape):
    return {"w": np.random.default_rng(0).normal(size=(*batch_shape, 64, 256))}


def with_guide(*leading, **options):
    params = {"loc": jax.random.normal(KEY, (*leading, 64, 256))}
    options |= {"guide": guide, "params": params, "num_samples": 101, "return_sites": ["y"]}
    return Predictive(network, **options)


def with_autoguide():
    auto = autoguide.AutoNormal(network)
    svi = SVI(network, auto, numpyro.optim.Adam(0.1), Trace_ELBO())
    params = svi.get_params(svi.init(KEY, X))
    return Predictive(network, guide=auto, params=params, num_samples=101, return_sites=["y"])


def walk(x):
    w = numpyro.sample("w", dist.Normal().expand([64, 256]).to_event())
    scan(lambda y, row: (numpyro.sample("y", dist.Normal(y + (row @ w).mean())), None), 0.0, x)


PREDICTIVES = {
    "a guide": with_guide,
    "a guide, all at once": lambda: with_guide(parallel=True),
    "a guide with two sets of parameters": lambda: with_guide(2, batch_ndims=1),
    "an autoguide": with_autoguide,
    "the prior": lambda: Predictive(network, num_samples=101, return_sites=["y"], parallel=True),
    "samples on disk": lambda: Predictive(network, weights(101)),
    "samples on disk, by chain": lambda: Predictive(network, weights(3, 37), batch_ndims=2),
    "a scan": lambda: Predictive(walk, weights(101)),
}


def on_disk(predictive, folder):
    for name, value in predictive.posterior_samples.items():
        np.save(folder / name, value)
        predictive.posterior_samples[name] = np.load(folder / f"{name}.npy", mmap_mode="r")
    return predictive


@slow
@pytest.mark.parametrize("name", PREDICTIVES)
def test_batches_give_the_stock_draws(name, tmp_path, caplog):
    stock = on_disk(PREDICTIVES[name](), tmp_path)
    small = shrink(stock, "3MiB")
    assert isinstance(small, Predictive)
    assert (inspect(stock, (X,), budget="3MiB").fits, inspect(small, (X,)).fits) == (False, True)
    for key in KEY, jax.random.PRNGKey(4):
        got, expected = small(key, X), stock(key, X)
        assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, expected)
        assert_close(got, expected, 1e-5)
    (message,) = caplog.messages
    assert "draws at a time" in message


@slow
def test_it_runs_under_jit_and_keeps_to_the_budget_there():
    stock, small = with_guide(), shrink(with_guide(), "2MiB")
    assert_close(jax.jit(small)(KEY, X), stock(KEY, X), 1e-5)
    needs = [xla_memory(each, KEY, X).temp_size_in_bytes for each in (small, stock)]
    assert needs[0] < 2 * MIB < needs[1] / 3


@slow
def test_discrete_sites_are_inferred_as_numpyro_does():
    def mixture(y):
        centres = numpyro.sample("centres", dist.Normal().expand([64]).to_event())
        with numpyro.plate("rows", len(y)):
            which = numpyro.sample("which", dist.Categorical(jnp.ones(64) / 64))
            numpyro.sample("y", dist.Normal(centres[which], 0.1), obs=y)

    samples = {"centres": jax.random.normal(KEY, (50, 64))}
    stock = Predictive(mixture, samples, infer_discrete=True, parallel=True, return_sites=["which"])
    assert not inspect(stock, (X.ravel(),), budget="2MiB").fits
    got = shrink(stock, "2MiB")(KEY, X.ravel())
    np.testing.assert_array_equal(got["which"], stock(KEY, X.ravel())["which"])


@slow
@pytest.mark.parametrize("draws", [1, 3])
def test_a_draw_that_is_too_large_by_itself_is_rewritten(draws, caplog):
    def deeper(x):
        w = numpyro.sample("w", dist.Normal(0.0, 0.1).expand([64, 256]).to_event())
        hidden = jnp.tanh(x @ w).cumsum(-1)  # which XLA cannot fuse away
        numpyro.sample("y", dist.Normal(hidden.mean(-1), 0.1))

    x = jax.random.normal(KEY, (8000, 64))
    stock = Predictive(deeper, num_samples=draws, return_sites=["y"])
    assert_close(shrink(stock, "5MiB")(KEY, x), stock(KEY, x), 1e-5)
    assert "1 draw at a time; " in caplog.text


@slow
def test_on_an_accelerator_results_that_do_not_fit_go_to_the_host(monkeypatch):
    use_device(monkeypatch, shares_host_memory=False)
    stock, x = Predictive(line, {"a": jnp.arange(90.0).reshape(3, 30)}, batch_ndims=2), X.ravel()
    got = shrink(stock, "100KiB")(KEY, x)
    assert isinstance(got["y"], np.ndarray)
    assert_close(got, stock(KEY, x), 1e-6)


def test_one_that_fits_runs_as_it_is(caplog):
    caplog.set_level(logging.WARNING)
    stock = Predictive(line, num_samples=5)
    np.testing.assert_array_equal(shrink(stock)(KEY, x=X)["y"], stock(KEY, x=X)["y"])
    assert not caplog.messages
    assert "Nothing to fix" in str(inspect(stock, (X,)))


def test_results_are_reported_by_site_and_refused_before_they_are_made():
    stock, x = Predictive(line, {"a": jnp.ones(10**5)}, return_sites=["y"]), jnp.ones(40_000)
    report = inspect(stock, (x,), budget="1GiB")
    assert report.peak_bytes == pytest.approx(16e9, rel=0.01)
    assert (report.kind, report.fits, codes(report)) == ("predictive", False, ["stored-draws"])
    assert report.holders[0].site == "y"
    assert (
        recommended(report).how == 'jaxmem.numpyro.shrink(predictive, "1GiB", draws="predictions")'
    )
    assert report.holders[0].stack[0].line == line_of(line, '"y"')
    assert jaxmem.Report.from_dict(report.to_dict()) == report
    with pytest.raises(
        jaxmem.BudgetError, match=r'(?s)prediction of line.*site "y".*ask for fewer'
    ):
        shrink(stock, "1GiB")(KEY, x)


@pytest.mark.parametrize(
    ("stock", "x", "setting", "value"),
    [
        (Predictive(line, {"a": f32(4000)}), f32(40_000), "return_sites", ["y"]),
        (
            Predictive(network, {"w": f32(400, 64, 256)}, parallel=True),
            f32(4000, 64),
            "parallel",
            False,
        ),
    ],
)
def test_a_setting_that_is_advised_gives_the_figure_beside_it(stock, x, setting, value):
    option = recommended(inspect(stock, (x,), budget="1GiB"))
    assert option.how == f"Predictive(..., {setting}={value})".replace("'", '"')
    setattr(changed := copy.copy(stock), setting, value)
    assert inspect(changed, (x,), budget="1GiB").peak_bytes == option.peak_bytes


def test_fewer_sites_and_batches_are_advised_together_where_neither_is_enough():
    def guide(x):
        numpyro.sample("a", dist.Normal().expand(x.shape))

    report = inspect(Predictive(line, guide=guide, num_samples=4000), (f32(40_000),), budget="1GiB")
    how = 'jaxmem.numpyro.shrink(Predictive(..., return_sites=["y"]), "1GiB")'
    assert recommended(report).how == how
    changed = Predictive(line, guide=guide, num_samples=4000, return_sites=["y"])
    assert inspect(shrink(changed, "1GiB"), (f32(40_000),)).fits


def test_a_guides_draws_are_counted_and_cured():
    report = inspect(with_guide(), (X,), budget="3MiB")
    # NumPyro stacks the guide's parameters too.
    assert {each.site: each.bytes for each in report.holders[:2]} == dict.fromkeys(
        ["w", "loc"], 101 * 2**16
    )
    assert recommended(report).how == 'jaxmem.numpyro.shrink(predictive, "3MiB")'
    cured = inspect(shrink(with_guide(), "3MiB"), (X,))
    assert cured.confirmed.peak_bytes == recommended(report).peak_bytes


@pytest.mark.parametrize(
    "subject",
    [
        jnp.sum,
        Predictive(jnp.sum, num_samples=3),
        lambda x: Predictive(line, num_samples=3)(KEY, x),
        lambda x: MCMC(NUTS(line), num_warmup=1, num_samples=1).run(KEY, x),
    ],
)
def test_a_callable_that_is_no_model_is_refused(subject):
    with pytest.raises(jaxmem.JaxmemError, match="is no NumPyro model"):
        inspect(subject, (X,))


@pytest.mark.parametrize("batch_shape", [(), (203,), (3, 67)])
def test_results_that_do_not_fit_go_to_a_folder(batch_shape, tmp_path):
    x, samples = jnp.linspace(0, 1, 4000), {"a": jax.random.normal(KEY, batch_shape)}
    stock = Predictive(line, samples, batch_ndims=len(batch_shape), return_sites=["y", "mean", "a"])
    small = shrink(stock, "1MiB", draws=tmp_path)
    assert inspect(small, (x,)).fits and str(tmp_path) in str(small.plan(x))
    assert not [*tmp_path.iterdir()]
    for run in "run-1", "run-2":
        got, want = small(KEY, x), stock(KEY, x)
        assert [*got] == [*want] and isinstance(got["y"], np.memmap)
        assert_close(got, want)
        stored = jaxmem.numpyro.load_draws(tmp_path)
        assert (stored.folder.name, stored.finished) == (run, stored.planned)
        np.testing.assert_array_equal(stored.get_samples()["y"], got["y"].reshape(-1, 4000))


def test_a_folder_is_advised_where_the_results_alone_are_over_the_budget():
    predictive = Predictive(line, {"a": jnp.zeros(500)}, return_sites=["y"])
    how = recommended(inspect(predictive, (f32(4000),), budget="1MiB")).how
    assert how == 'jaxmem.numpyro.shrink(predictive, "1MiB", draws="predictions")'


def test_a_full_disk_keeps_the_draws_that_are_finished(tmp_path, monkeypatch):
    def write(writer, chain, start, rows, original=folder.Writer.write):
        if start > 100:
            raise OSError(28, "No space left on device")
        original(writer, chain, start, rows)

    monkeypatch.setattr(folder.Writer, "write", write)
    monkeypatch.setattr(storing, "_SECONDS_BETWEEN_COMMITS", 0)
    stock, x = Predictive(line, {"a": jnp.arange(500.0)}), jnp.linspace(0, 1, 4000)
    with pytest.raises(jaxmem.JaxmemError, match=r"No space left.* of the 500 draws"):
        shrink(stock, "1MiB", draws=tmp_path)(KEY, x)
    kept = jaxmem.numpyro.load_draws(tmp_path).get_samples()["y"]
    assert 100 < len(kept) < 500
    assert_close(kept, stock(KEY, x)["y"][: len(kept)])
