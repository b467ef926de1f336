"""However a user's code reaches a number, an array or a parameter, a compiled model does what NumPy does."""

import builtins
import collections
import dataclasses
import functools
import sys
import types

import numpy as np
import pytest
from fixtures.models import fit, table
from fixtures.sampling import examples
from hypothesis import given
from hypothesis import strategies as st

import minidl as md

X, WIDTH = table(12)[0], 4
Y = np.tanh(X[:, ::-1])


@dataclasses.dataclass(slots=True)
class Slotted:
    item: object = None


# A route takes the part that will read, and gives a function that stores something and one that reads it.
def attribute(part):
    return functools.partial(setattr, part, "item"), lambda self: self.item


def class_attribute(part):
    return functools.partial(setattr, type(part), "item"), lambda self: self.item


def global_name(part):
    names = {}
    return functools.partial(names.__setitem__, "ITEM"), eval("lambda self: ITEM", names)


def closure(part):
    item = None

    def store(value):
        nonlocal item
        item = value

    return store, lambda self: item


def lazy_import(part):
    module, name = sys.modules[__name__], f"ITEM_OF_{type(part).__name__}"
    return functools.partial(setattr, module, name), lambda self: getattr(__import__(__name__, fromlist="_"), name)


def nested(part):
    part.config = {"train": [{}]}
    return functools.partial(part.config["train"][0].__setitem__, "item"), lambda self: self.config["train"][0]["item"]


def held_in(kind):
    def route(part):
        return lambda value: setattr(part, "holder", kind(item=value)), lambda self: self.holder.item

    return route


def slots(part):
    holder = Slotted()
    return functools.partial(setattr, holder, "item"), lambda self: holder.item


def partial(part):
    read = functools.partial(lambda self, item: item)
    return functools.partial(read.keywords.__setitem__, "item"), read


def mapping(kind):
    def route(part):
        return lambda value: setattr(part, "table", kind({"item": value})), lambda self: self.table["item"]

    return route


def another_model(part):
    other = md.Sequential([md.Dense(1)], input_shape=1)
    return functools.partial(setattr, other[0], "item"), lambda self: other[0].item


ROUTES = {each.__name__: each for each in (attribute, class_attribute, global_name, closure, lazy_import, nested)}
ROUTES |= {"slots": slots, "partial": partial, "another_model": another_model}
ROUTES |= {"namespace": held_in(types.SimpleNamespace), "held_slots": held_in(Slotted)}
ROUTES |= {"named_tuple": held_in(collections.namedtuple("Named", "item"))}
ROUTES |= {"ordered": mapping(collections.OrderedDict)}
ROUTES |= {"frozen": mapping(getattr(builtins, "frozendict", types.MappingProxyType))}
USES = {
    "scale": lambda x, item: x * item,
    "shift": lambda x, item: np.tanh(x + item * item),
    "floor": lambda x, item: np.maximum(x, -item),
    "choice": lambda x, item: np.where(x > 0, x, item * x),
    "power": lambda x, item: (1 + x * x) ** item - 1,
    "product": lambda x, item: x @ (np.eye(WIDTH, dtype=x.dtype) * item),
}
KINDS = ["number", "array", "array in place", "own parameter", "other's parameter"]


class Reader:
    """Gives one part something to read by some route, and changes that thing when asked."""

    def __init__(self, part, route, kind, use, own):
        self.store, read = ROUTES[route](part)
        self.kind, self.rng = kind, np.random.default_rng(0)
        self.teacher = md.Sequential([md.Dense(WIDTH)], input_shape=1, seed=0)
        self.item = {"own parameter": own, "other's parameter": self.teacher[0].bias}.get(kind)
        if self.item is None:
            self.item = 0.5 if kind == "number" else np.full(WIDTH, 0.5, np.float32)
        self.store(self.item)
        self.change()
        value_of = (lambda self: read(self).value) if "parameter" in kind else read
        type(part).use = lambda self, x: USES[use](x, value_of(self))

    def change(self):
        new = self.rng.uniform(0.2, 0.9, WIDTH).astype(np.float32)
        if self.kind == "array in place":
            self.item[...] = new
        elif self.kind == "own parameter":
            self.item.value = new
        elif self.kind == "other's parameter":
            self.teacher.set_weights([np.ones((1, WIDTH)), new])
        else:
            self.store(float(new[0]) if self.kind == "number" else new)


class Changing(md.Callback):
    def __init__(self, readers):
        self.readers = readers

    def change(self, *_):
        for reader in self.readers:
            reader.change()


class AfterSteps(Changing):
    on_step_end = Changing.change


class BeforeEpochs(Changing):
    on_epoch_begin = Changing.change


def written(of_layer, of_loss, of_optimizer):
    """A model whose layer, loss and optimizer read as these (route, kind, use) say, and their readers."""

    class Middle(md.Layer):
        rowwise = traceable = True

        def forward(self, x, ctx):
            return self.use(x)

    class Error(md.Loss):
        rowwise = traceable = True

        def rows(self, outputs, targets):
            return ((self.use(outputs) - targets) ** 2).mean(axis=1)

    class Descent(md.Optimizer):
        slots, traceable = 1, True

        def update(self, weights, grad, state, lr, step):
            state[0][...] = self.use(state[0]) + grad
            weights -= lr * np.tanh(state[0])

    first, middle, loss, optimizer = md.Dense(WIDTH), Middle(), Error(), Descent(0.02)
    md.Sequential([first], input_shape=WIDTH, seed=0)
    readers = [Reader(middle, *of_layer, first.bias), Reader(loss, *of_loss, first.bias)]
    readers.append(Reader(optimizer, of_optimizer, "number", "scale", None))
    layers = [first, md.Tanh(), middle, md.Dense(WIDTH)]
    return md.Sequential(layers, input_shape=WIDTH, seed=0, loss=loss, optimizer=optimizer), readers


CALLS = {
    "predict": lambda model, readers: model.predict(X),
    "evaluate": lambda model, readers: model.evaluate(X, Y)["loss"],
    "gradients": lambda model, readers: model.gradients(X, Y)[1],
    "train_step": lambda model, readers: model.train_step(X, Y),
    "steps": lambda model, readers: fit(model, (X, Y), batch_size=4, callbacks=[AfterSteps(readers)])["loss"],
    "epochs": lambda model, readers: fit(model, (X, Y), epochs=3, callbacks=[BeforeEpochs(readers)])["loss"],
}
routes = st.sampled_from([*ROUTES])
readings = st.tuples(routes, st.sampled_from(KINDS), st.sampled_from([*USES]))


@pytest.fixture(scope="module", autouse=True)
def forgets_its_classes():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(md.support.Configurable, "registry", dict(md.support.Configurable.registry))
        yield


def assert_compiled_as_on_numpy(run, monkeypatch, capsys):
    pytest.importorskip("minidl.fast", exc_type=ImportError)
    found = {}
    for backend in ("numpy", "numba"):
        monkeypatch.setenv("MINIDL_BACKEND", backend)
        model, found[backend] = run()
    np.testing.assert_allclose(found["numba"], found["numpy"], rtol=1e-3, atol=1e-4)
    model.summary()
    printed = capsys.readouterr()
    assert "NumPy" not in printed.err and printed.out.endswith("\ncompiled\n")


@examples(60)
@given(of_layer=readings, of_loss=readings, of_optimizer=routes, calls=st.lists(st.sampled_from([*CALLS]), max_size=2))
def test_the_compiled_result_is_numpys(of_layer, of_loss, of_optimizer, calls, monkeypatch, capsys):
    def run():
        model, readers = written(of_layer, of_loss, of_optimizer)
        found = []
        for reader in readers:
            for call in ["train_step", *calls]:
                found.append(CALLS[call](model, readers))
                reader.change()
        return model, np.concatenate([*found, *model.get_weights()], axis=None)

    assert_compiled_as_on_numpy(run, monkeypatch, capsys)


@pytest.mark.parametrize("route", ROUTES)
def test_each_route_is_followed(route, backend, capsys):
    model, (reader, *_) = written((route, "number", "scale"), ("closure", "number", "scale"), "closure")
    for gain in (2.0, 3.0, -1.0):
        reader.store(gain)
        expected = gain * np.tanh(X @ model[0].weights.value + model[0].bias.value) @ model[-1].weights.value
        np.testing.assert_allclose(model.predict(X), expected, atol=1e-5)
    assert "NumPy" not in capsys.readouterr().err


@examples(60)
@given(route=routes, kind=st.sampled_from(["own parameter", "other's parameter"]))
def test_check_gradients_covers_each_parameter_that_is_read(route, kind):
    model, _ = written((route, kind, "scale"), (route, kind, "scale"), "closure")
    md.check_gradients(model, X[:2])
    md.check_gradients(model.loss, X[:2], Y[:2])
    for part, arguments in ((model[2], [X[:2]]), (model.loss, [X[:2], Y[:2]])):
        use = type(part).use
        type(part).use = lambda self, x, use=use: x * md.autodiff.stop_gradient(use(self, np.ones(WIDTH, x.dtype)))
        with pytest.raises(AssertionError, match="gradient"):
            md.check_gradients(part, *arguments)


@examples(100)
@given(of_layer=readings, of_loss=readings, of_optimizer=routes)
def test_a_saved_model_loads_the_same_or_is_refused(of_layer, of_loss, of_optimizer, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("MINIDL_BACKEND", "numpy")
    model, readers = written(of_layer, of_loss, of_optimizer)
    fit(model, (X, Y), batch_size=4, callbacks=[AfterSteps(readers)])
    path = tmp_path_factory.mktemp("routes") / "model.safetensors"
    try:
        model.save(path)
    except ValueError as error:
        assert "not saved" in str(error) and not path.exists()
        return
    loaded = md.load(path)
    found = [[fit(each, (X, Y), batch_size=4)["loss"], each.predict(X).tolist()] for each in (loaded, model)]
    assert found[0] == found[1]


@pytest.mark.parametrize("by", ["callback", "steps"])
@pytest.mark.parametrize("where", ["layer", "loss"])
def test_a_weight_that_is_annealed_at_every_step_needs_no_new_recordings(by, where, monkeypatch, capsys):
    tape = pytest.importorskip("minidl.fast", exc_type=ImportError).Tape
    recordings, finish = [], tape.finish
    monkeypatch.setattr(tape, "finish", lambda self: recordings.append(self) or finish(self))

    def run():
        model, readers = written(*[("closure", "number", "scale")] * 2, "closure")
        part, optimizer = model[2] if where == "layer" else model.loss, model.optimizer
        if by == "steps":
            type(part).use = lambda self, x: x * min(1, optimizer.steps / 100)
        callbacks = [AfterSteps([readers[where == "loss"]])] if by == "callback" else []
        fit(model, (X, Y), batch_size=4, callbacks=callbacks)
        early = len(recordings)
        history = fit(model, (X, Y), batch_size=4, epochs=10, callbacks=callbacks)
        assert len(recordings) == early <= 3
        return model, np.concatenate([history["loss"], *model.get_weights()], axis=None)

    assert_compiled_as_on_numpy(run, monkeypatch, capsys)
    assert recordings
