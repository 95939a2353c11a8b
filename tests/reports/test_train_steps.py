import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import MIB, W, codes, f32, import_nnx, recommended, rollout
from jax.example_libraries import optimizers

import jaxmem

ADAM = optax.adam(1e-3)
WIDTH = 512
BATCH = {"x": jnp.ones((1024, WIDTH)), "y": jnp.ones((1024, WIDTH))}
WEIGHTS = [jnp.ones((WIDTH, WIDTH))] * 3


def mse(predict, batch):
    return jnp.mean((predict(batch["x"]) - batch["y"]) ** 2)


def loss(params, batch):
    return mse(lambda x: functools.reduce(lambda h, w: jnp.tanh(h @ w), params, x), batch)


def step_of(loss):
    def train_step(params, opt_state, batch):
        value, grads = jax.value_and_grad(loss)(params, batch)
        updates, opt_state = ADAM.update(grads, opt_state)
        return optax.apply_updates(params, updates), opt_state, value

    return train_step


def plain():
    return step_of(loss), (WEIGHTS, ADAM.init(WEIGHTS), BATCH)


def linen():
    model = nn.Sequential([nn.Dense(WIDTH), nn.gelu, nn.LayerNorm(), nn.Dense(WIDTH)])
    params = model.init(jax.random.key(0), BATCH["x"][:1])
    step = step_of(lambda params, batch: mse(lambda x: model.apply(params, x), batch))
    return step, (params, ADAM.init(params), BATCH)


def equinox():
    model = eqx.nn.MLP(WIDTH, WIDTH, WIDTH, 2, key=jax.random.key(0))

    def train_step(model, opt_state, batch):
        value, grads = eqx.filter_value_and_grad(lambda m: mse(jax.vmap(m), batch))(model)
        updates, opt_state = ADAM.update(grads, opt_state)
        return eqx.apply_updates(model, updates), opt_state, value

    return train_step, (model, ADAM.init(eqx.filter(model, eqx.is_array)), BATCH)


def nnx_in_place():
    nnx = import_nnx()
    layers = [nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(seed)) for seed in range(2)]
    model = nnx.Sequential(layers[0], nnx.relu, layers[1])

    def train_step(model, optimiser, batch):
        value, grads = nnx.value_and_grad(mse)(model, batch)
        optimiser.update(model, grads)
        return value

    return train_step, (model, nnx.Optimizer(model, ADAM, wrt=nnx.Param), BATCH)


class Trainer:
    start, update, get_params = map(staticmethod, optimizers.adam(1e-3))

    def train_step(self, state, batch):
        return self.update(1, jax.grad(loss)(self.get_params(state), batch), state)


def bound_method():
    return Trainer().train_step, (Trainer.start(WEIGHTS), BATCH)


@pytest.mark.parametrize("build", [plain, linen, equinox, nnx_in_place, bound_method])
@pytest.mark.parametrize("donates", [False, True])
def test_a_step_is_split_by_role_and_is_close_to_xla(build, donates):
    step, args = build()
    donated = tuple(range(len(args) - 1)) if donates else ()
    report = jaxmem.inspect(step, args, donate_argnums=donated, confirm=True)
    assert report.peak_bytes == pytest.approx(report.confirmed.peak_bytes, rel=0.15)
    parameters, optimiser, batch, residuals, _ = report.roles
    assert optimiser.bytes == pytest.approx(2 * parameters.bytes, rel=0.01)
    assert (batch.bytes, batch.label, residuals.bytes > 0) == (4 * MIB, "batch: batch", True)
    assert sum(role.bytes for role in report.roles) == report.confirmed.peak_bytes
    assert not (donates and "missing-donation" in codes(report))


def test_roles_go_down_to_pytree_paths():
    report = jaxmem.inspect(*plain())
    assert [role.label for role in report.roles[:2]] == [
        "parameters: params",
        "optimiser state: opt_state[0]",
    ]
    assert "opt_state[0].mu[2]: f32[512,512]" in [part.label for part in report.roles[1].parts]
    assert jaxmem.Report.from_dict(report.to_dict()) == report


def test_missing_donation_gives_the_gain_and_a_jitted_step_has_its_own():
    step, (params, state, _) = plain()
    args = params, state, jax.tree.map(lambda x: x[:8], BATCH)
    before = jaxmem.inspect(step, args, confirm=True)
    (finding,) = before.findings
    assert "jax.jit(train_step, donate_argnums=(0, 1))" in finding.message
    after = jaxmem.inspect(jax.jit(step, donate_argnums=(0, 1)), args, confirm=True)
    gain = before.confirmed.peak_bytes - after.confirmed.peak_bytes
    assert (after.findings, finding.bytes) == ((), pytest.approx(gain, rel=0.15))


def test_a_step_is_offered_a_cure_under_its_own_name():
    step = step_of(lambda params, batch: rollout(params, 4000) * batch)
    args = W, ADAM.init(W), 1.0
    report = jaxmem.inspect(jax.jit(step), args)
    assert "loop-residuals" in codes(report)
    assert recommended(report).how == "jaxmem.shrink(train_step)"


def test_a_step_that_updates_its_model_in_place_is_not_taken_for_a_loss():
    step, args = nnx_in_place()
    assert not jaxmem.shrink(step).plan(*args).grad


def test_assert_fits():
    jaxmem.testing.assert_fits(rollout, (W,), "14MiB")
    with pytest.raises(AssertionError) as caught:
        jaxmem.testing.assert_fits(rollout, (f32(2**20),), "1GiB")
    for words in "limit is 1.0 GiB", "needs 3.1 GiB", "helpers.py", "400 steps":
        assert words in str(caught.value)
    with pytest.raises(AssertionError, match="XLA's own figure"):
        jaxmem.testing.assert_fits(rollout, (W,), "12MiB")
    with pytest.raises(AssertionError, match="no gradient"):
        jaxmem.testing.assert_fits(rollout, (W, jnp.int32(3)), "1GiB")


def large_state():
    weights = [f32(16_384, 16_384)] * 8
    batch = {"x": f32(8, 16_384), "y": f32(8, 16_384)}
    return step_of(loss), (weights, jax.eval_shape(ADAM.init, weights), batch)


def test_a_state_over_the_budget_comes_first_with_a_figure_for_each_cure():
    report = jaxmem.inspect(*large_state(), budget="16GiB", donate_argnums=(0, 1), confirm=False)
    assert (codes(report)[0], report.options) == ("large-arguments", ())
    lines = [" ".join(line.split()) for line in report.findings[0].message.splitlines()]
    assert lines[0].startswith("The arguments alone take 24 GiB (opt_state 16 GiB, params 8.0 GiB)")
    assert lines[1:] == [
        "8.0 GiB on each device, if they are sharded over 4",
        "24 GiB with the optimiser's state in 16 bits",
        "16 GiB with a factored state and no momentum, as in optax.adafactor",
    ]


def test_a_state_over_the_budget_that_is_not_donated_is_told_so():
    report = jaxmem.inspect(*large_state(), budget="16GiB", confirm=False)
    assert "The results add 24 GiB, unless the state is donated" in report.findings[0].message


def test_a_refusal_begins_with_the_state():
    step, args = large_state()
    with pytest.raises(jaxmem.BudgetError, match=r"^The arguments alone take 24 GiB"):
        jaxmem.shrink(step, "16GiB", remedies=[]).plan(*args)


def test_the_default_budget_of_a_card_is_explained(monkeypatch):
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "0.75")
    words = "The budget is 80% of the 59 GiB that JAX takes of the card's 79 GiB"
    notes = (
        " ".join(jaxmem.inspect(*plain(), device="h100", budget=budget, confirm=False).notes)
        for budget in (None, "30GiB")
    )
    assert [words in each for each in notes] == [True, False]
