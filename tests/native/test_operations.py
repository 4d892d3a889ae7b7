"""Each operation against XLA, on random shapes and types, with awkward values and indices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from neuralode.native import Unsupported, compile_function
from neuralode.native.compiler import translate

pytestmark = pytest.mark.usefixtures("x64")

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 25))]
FLOATS, INTEGERS = ["float32", "float64"], ["int8", "int32", "int64", "uint8", "uint32"]
LENGTHS = [1, 2, 3, 5, 8, 13, 16, 37]


class Draw:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def one(self, choices):
        return choices[self.rng.integers(len(choices))]

    def shape(self, rank, empty=0.0):
        return tuple(0 if self.rng.random() < empty else self.one(LENGTHS) for _ in range(rank))

    def array(self, shape, dtype=None, awkward=0.1):
        dtype = np.dtype(dtype or self.one([*FLOATS, *INTEGERS, "bool"]))
        values = (3 * self.rng.normal(size=shape)).astype("f8" if dtype.kind == "f" else "i8")
        if dtype.kind == "b":
            return values > 0
        if dtype.kind == "f":
            edges = np.array([np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, 0.5, 2.5, 1e30, -1e-30])
        else:
            edges = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1], dtype)
        odd = self.rng.random(shape) < awkward
        return np.where(odd, self.rng.choice(edges, shape).astype(dtype), values.astype(dtype))


@pytest.fixture(params=SEEDS)
def draw(request):
    return Draw(request.param)


def agree(*cases, units=4, floor=0):
    """Each case is a function and its arguments. They are compiled together, which is quicker."""

    def everything(arguments):
        return [function(*own) for (function, *_), own in zip(cases, arguments)]

    arguments = [[np.asarray(x) for x in case[1:]] for case in cases]
    ours = jax.jit(compile_function(everything, arguments))(arguments)
    for case, found, right in zip(cases, ours, jax.jit(everything)(arguments)):
        for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(right), strict=True):
            name = f"{case[0]} of {[jax.typeof(x) for x in case[1:]]}"
            if b.dtype.kind == "f":
                eps = np.finfo(b.dtype).eps
                np.testing.assert_allclose(
                    a, b, units * eps, floor * eps, err_msg=name, strict=True
                )
            else:
                np.testing.assert_array_equal(a, b, name, strict=True)


def test_arithmetic(draw):
    binary = [lax.add, lax.sub, lax.mul, lax.div, lax.rem, lax.max, lax.min]
    binary += [lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge]
    of_floats = [lax.neg, lax.abs, lax.sign, lax.floor, lax.ceil, lax.round, jnp.round, lax.sqrt]
    of_floats += [lax.is_finite, lax.square, jnp.signbit]
    of_bits = [lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor, lax.shift_left]
    of_bits += [lax.shift_right_logical, lax.shift_right_arithmetic]

    def case(function, dtypes, count):
        shape, dtype = draw.shape(draw.one([0, 1, 2, 2]), empty=0.03), draw.one(dtypes)
        return function, *(draw.array(shape, dtype, 0.3) for _ in range(count))

    agree(
        *(case(f, dtypes, 2) for f in binary for dtypes in (FLOATS, INTEGERS)),
        *(case(f, FLOATS, 1) for f in of_floats),
        *(case(f, INTEGERS, 2) for f in of_bits),
        *(case(f, INTEGERS[:3], 1) for f in (lax.neg, lax.abs, lax.sign, lax.population_count)),
        *(case(f, ["bool"], 2) for f in (jnp.add, jnp.multiply, jnp.maximum, lax.lt, lax.ne)),
        *(case(f, FLOATS, 2) for f in (lax.nextafter, jnp.copysign, jnp.fmin)),
        case(lax.bitwise_not, [*INTEGERS, "bool"], 1),
        case(lambda a, b, c: (jnp.where(a > b, a, c), lax.clamp(a, b, c)), FLOATS, 3),
        *(
            case(lambda x, to=to: x.astype(to), dtypes, 1)
            for to in [*FLOATS, *INTEGERS, "bool"]
            for dtypes in (FLOATS, [*INTEGERS, "bool"])
        ),
    )


def test_elementary_functions_at_awkward_values(draw):
    names = "exp expm1 log log1p tanh logistic sin cos tan asin acos atan sinh cosh asinh acosh"
    unary = [getattr(lax, name) for name in f"{names} atanh erf erfc cbrt rsqrt".split()]
    arrays = [draw.array((2, draw.one(LENGTHS)), draw.one(FLOATS), 0.4) for _ in range(25)]
    binary = [(f, *arrays.pop()) for f in (lax.pow, lax.atan2, lax.pow)]
    agree(*((f, x[0]) for f, x in zip(unary, arrays)), *binary, units=300)


@pytest.mark.parametrize("dtype", FLOATS)
def test_vectorised_functions_are_accurate_over_their_whole_range(dtype):
    limits, rng = np.finfo(dtype), np.random.default_rng(0)
    wide = np.exp(rng.uniform(np.log(limits.tiny) + 20, np.log(limits.max), 2000))
    moderate = rng.uniform(-1, 1, 6000) * np.repeat([1, 20, np.log(limits.max) - 3], 2000)
    signed = np.r_[moderate, wide[wide < 1], -wide[wide < 1]]
    positive = np.r_[wide, np.exp(moderate[:2000]), 1 + moderate[:2000] * 1e-4]
    cases = {"exp": signed, "expm1": signed, "tanh": signed, "log": positive}
    cases |= {"log1p": np.r_[positive, moderate[:2000]], "sin": signed, "cos": signed}
    cases = {name: x.astype(dtype) for name, x in cases.items()}
    found = compile_function(lambda xs: {k: getattr(jnp, k)(x) for k, x in xs.items()}, cases)(
        cases
    )
    for name, x in cases.items():
        right = getattr(np, name)(x.astype(np.longdouble)).astype(float)
        np.testing.assert_allclose(found[name], right, rtol=4 * limits.eps, err_msg=name)


def test_powers_in_single_precision():
    edges = np.array([0, -0.0, 1, -1, 2, -3, 0.2, -0.2, 30, np.inf, -np.inf, np.nan], "float32")
    x, y = np.meshgrid(edges, edges, indexing="ij")
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(
            compile_function(lax.pow, x, y)(x, y), x**y, rtol=2e-7, atol=2e-38
        )


def test_tanh_rounds_correctly_where_it_is_flat():
    x = np.linspace(2, 12, 5000, dtype="float32")
    error = np.asarray(compile_function(jnp.tanh, x)(x)) - np.tanh(x.astype(float))
    assert np.abs(error).max() < 0.6 * 2.0**-24


def test_moving_data(draw):
    def cases():
        x = draw.array(draw.shape(3, empty=0.05))
        order, axis = draw.rng.permutation(3), draw.one(range(3))
        cuts = tuple(slice(draw.one([None, 1]), None, draw.one([1, 2, -1, -3])) for _ in range(3))
        pads = [
            (draw.one([-1, 0, 2]) * (n > 1), draw.one([-1, 0, 1]) * (n > 1), draw.one([0, 0, 2]))
            for n in x.shape
        ]
        yield lambda x: x.transpose(order)[cuts], x
        yield lambda x: (x.transpose(order).ravel(), x[cuts].reshape(x[cuts].shape[::-1])), x
        yield (
            lambda x: (
                jnp.concatenate([x, x[::-1], jnp.ones_like(x)], axis)[..., None] + x.dtype.type(1)
            ),
            x,
        )
        yield lambda x: jnp.broadcast_to(x[:, None], (len(x), 3, *x.shape[1:])), x
        yield lambda x: x + jnp.pad(x[1:], [(min(len(x), 1), 0), (0, 0), (0, 0)]) + x, x
        yield lambda x, fill: lax.pad(x, fill, pads), x, draw.array((), x.dtype)
        yield (lambda: lax.broadcasted_iota("int32", x.shape, axis),)

    agree(*cases(), *cases(), *cases())


def test_indexing_with_indices_out_of_range(draw):
    def cases():
        x = draw.array(draw.shape(2), draw.one([*FLOATS, "int32"]))
        sizes = tuple(draw.rng.integers(1, n + 1) for n in x.shape)
        kind = draw.one(["int32", "int64", "uint8"])
        starts, rows = draw.array((2,), kind), draw.array((draw.one([0, *LENGTHS]),), kind)
        own, part = draw.array((len(x), 3), kind), draw.array(sizes, x.dtype)
        unique = draw.rng.permutation(len(x) + 4)[:5] + 0
        yield lambda x, at: lax.dynamic_slice(x, at, sizes), x, starts
        yield lambda x, y, at: (lax.dynamic_update_slice(x, y, at), x), x, part, starts
        yield (
            lambda x, i: (x[i], x[:, i], x.at[i, i].get(mode="fill"), x[np.array([0, -1])]),
            x,
            rows,
        )
        yield jax.vmap(lambda row, i: (row[i], row.at[i].max(row[0]), row.at[i[0]].set(7))), x, own
        yield lambda x, i: (x.at[i].add(x[0]), x.at[:, i].multiply(2), x.at[0, 0].add(1)), x, rows
        yield lambda x, i: x.at[i].set(x[i - 1]), x, unique
        yield jax.vmap(lambda x, at: lax.dynamic_update_slice(x, x[:1], at[:1])), x, own

    agree(*cases(), *cases(), units=100)


def test_reductions_and_sorting(draw):
    def cases():
        x = draw.array(draw.shape(3, empty=0.03), draw.one([*FLOATS, "int32"]), 0.01)
        y = draw.array(draw.shape(2), draw.one([*FLOATS, "int32"]))
        axes, axis = tuple(np.flatnonzero(draw.rng.random(3) < 0.6)), draw.one([0, 1])
        yield lambda x: (abs(x).sum(axes), (x > 0).all(axes), x + 1), x
        # Of several NaNs, argmax may find any. XLA's own maximum of a large array drops them.
        numbers = np.nan_to_num(y, posinf=np.inf)
        yield lambda y: (y.argmax(axis), y.argmin(), (y != 0).any(1 - axis), y.min(axis)), numbers
        yield lambda y: (jnp.cumsum(abs(y), axis), lax.cummax(y, axis, reverse=True)), y
        yield lambda y: (jnp.sort(y, axis), jnp.argsort(y, axis, descending=True)), y

    agree(*cases(), *cases(), *cases(), units=100)


def test_extremes_pass_on_nan(draw):
    x = draw.array((37, 5, 13), draw.one(FLOATS), 0.1)
    extremes = compile_function(lambda x: [x.max(0), x.min(2), x.max(), x.argmax(0)], x)(x)
    for found, right in zip(extremes, [x.max(0), x.min(2), x.max()]):
        np.testing.assert_array_equal(found, right)
    np.testing.assert_array_equal(np.take_along_axis(x, extremes[3][None], 0)[0], x.max(0))


def test_products(draw):
    def cases():
        dtype, (b, m, n, k) = draw.one([*FLOATS, *FLOATS, "int32"]), draw.shape(4, empty=0.02)
        sizes = {"b": b, "m": m, "n": draw.one([n, 64, 70]), "k": k, "j": 3}
        for form in (
            "mk,kn->mn",
            "km,nk->nm",
            "bmk,bkn->bnm",
            "k,nk->n",
            "mjk,njk->mn",
            "mk,bk->kmb",
        ):
            shapes = [tuple(sizes[x] for x in side) for side in form.split("->")[0].split(",")]
            yield (
                lambda *x, form=form: jnp.einsum(form, *x),
                *(draw.array(x, dtype, 0) for x in shapes),
            )

    agree(*cases(), *cases(), *cases(), floor=2000)


def test_convolutions_and_their_gradients(draw):
    def case():
        (inner, outer), dtype = draw.shape(2), draw.one(FLOATS)
        forms = draw.one([("NHWC", "HWIO", "NHWC"), ("NCHW", "OIHW", "NCHW")])
        sizes = {"N": 2, "H": 7, "W": 9, "C": inner}, {"H": 3, "W": 2, "I": inner, "O": outer}
        options = (draw.one([1, 2]), 1), draw.one(["SAME", "VALID"]), None, (1, draw.one([1, 2]))

        def convolve(x, kernel):
            y, back = jax.vjp(lambda *x: lax.conv_general_dilated(*x, *options, forms), x, kernel)
            return y, back(jnp.cos(jnp.arange(y.size, dtype=dtype)).reshape(y.shape))

        shapes = ([own[x] for x in form] for own, form in zip(sizes, forms))
        return convolve, *(draw.array(shape, dtype, 0) for shape in shapes)

    agree(case(), case(), floor=5000)


def test_linear_systems(draw):
    def cases(n):
        dtype = draw.one(FLOATS)
        a = draw.array((2, n, n), dtype, 0) + np.eye(n, dtype=dtype) * 8 * n
        options = {x: draw.one([True, False]) for x in ("left_side", "lower", "transpose_a")}
        yield jnp.linalg.inv, a[:, draw.rng.permutation(n)]
        yield lambda a, b: lax.linalg.triangular_solve(a, b, **options), *a

    agree(*cases(draw.one([1, 2, 3])), *cases(draw.one([5, 13])), floor=10)


def test_loops_and_branches_keep_what_is_still_needed(draw):
    def tangled(x, y, count):
        def step(i, carry):
            a, b, log = carry
            written = log.at[i].set(a[0])
            c, d = lax.switch(i - 1, [lambda: (a, b), lambda: (b, a + 1), lambda: (a[::-1], a)])
            inner = lax.fori_loop(0, i, lambda _, z: z[:, ::-1] + d, c)
            return b + log[0], inner - a, lax.cond(i > 1, lambda: written, lambda: log + 1)

        log = jnp.zeros((4, x.shape[1]), x.dtype)
        swapped = lax.fori_loop(0, count, lambda _, pair: pair[::-1], (x, y))
        sums = lax.scan(lambda total, row: (total + row, total), y[0], x)
        latest = [lax.fori_loop(0, n, lambda i, _: x * i, y, unroll=False) for n in (3, count)]
        return lax.fori_loop(0, count, step, (x, y, log)), swapped, sums, latest, x

    shapes = [draw.shape(2), (13, 37), (37, 2)]
    counts = draw.rng.permutation([0, 5, 5])
    agree(*((tangled, *draw.array((2, *x), "int32"), n) for x, n in zip(shapes, counts)))


def test_a_long_function_is_compiled_once():
    def long(x, table):
        for i in range(260):
            x = x[::-1] * 3 + table[i % 37, 1:]
        return x, table + x[0]

    def thrice(function):
        return lambda *arguments: function(*function(*function(*arguments)))

    arguments = np.arange(5, dtype="int32"), np.arange(74, dtype="int32").reshape(37, 2)
    called = jax.jit(long)
    found = compile_function(thrice(called), *arguments)(*arguments)
    jax.tree.map(np.testing.assert_array_equal, found, thrice(long)(*arguments))
    traced = (jax.jit(f).trace(*arguments) for f in (called, thrice(called)))
    once, often = (len(translate(x).text) for x in traced)
    assert often < 1.5 * once


def test_random_numbers_have_the_same_bits():
    agree((lambda seed: jax.random.bits(jax.random.key(seed), (37,)), 3))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (jnp.fft.rfft, "complex"),
        (lambda x: jnp.linalg.cholesky(jnp.diag(x)), "potrf"),
        (lambda x: jax.debug.print("{}", x), "side effect"),
    ],
)
def test_what_cannot_be_compiled_is_named(function, reason):
    with pytest.raises(Unsupported, match=reason):
        compile_function(function, jnp.ones(3))


def test_random_programs_share_buffers_safely(draw):
    """Integers, so that any difference is a fault. Every value may be read again much later."""

    def program(pool, index, rng, depth):
        def any_of(count):
            return [pool[-min(rng.geometric(0.35), len(pool))] for _ in range(count)]

        def inner(values, index):
            seeded = np.random.default_rng(rng.integers(2**30))
            return program([*pool, *values], jnp.int32(index), seeded, depth - 1)[: len(values)]

        for _ in range(rng.integers(2, 7)):
            a, b, c = any_of(3)
            choice = rng.integers(11 if depth else 8)
            if choice == 8:
                new = lax.fori_loop(0, abs(index) % 3, lambda i, x: inner(x, i), [a, b, c])
            elif choice == 9:
                new = lax.fori_loop(0, 2, lambda i, x: inner(x, i + index), [a, b])
            elif choice == 10:
                new = lax.cond(index % 2, lambda x: inner(x, index), lambda x: x, [a, b])
            else:
                new = [
                    [
                        a + 3 * b,
                        jnp.where(a > b, c, a - index),
                        a[::-1] - b,
                        a.T.reshape(a.shape),
                        a.at[index].set(b[0]),
                        a.at[:, index].add(a[:, 0]),
                        a - b.sum(rng.integers(2), a.dtype, keepdims=True),
                        jnp.concatenate([a[1:], b[index][None]]) + jnp.pad(c[1:], ((1, 0), (0, 0))),
                    ][choice]
                ]
            pool = [*pool, *new]
        return any_of(3)

    def case(shape):
        seed = draw.rng.integers(2**30)

        def function(a, b, index):
            return program([a, b], jnp.int32(index), np.random.default_rng(seed), 3)

        return function, *draw.array((2, *shape), "int32"), draw.one([1, 2, 5])

    agree(case(draw.one([(2, 3), (5, 5)])), case((37, 2)), case(draw.one([(8, 8), (13, 21)])))
