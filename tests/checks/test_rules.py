"""The pure judging rules, on arrays."""

import io

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from xrt.core.tensors import as_strings, pack, unpack
from xrt.graphs.graph import Graph
from xrt.judge import noise, weights
from xrt.judge.compare import deviation
from xrt.judge.invariants import Invariant, violation

rng = np.random.default_rng(0)
EMPTY = Graph((), (), ())


def differs(actual, reference):
    reference = np.float32(reference)
    return not deviation(np.float32(actual), reference, noise.by_steps(reference, 16)).agrees


def test_non_finite_values_must_be_in_the_same_places():
    assert not differs([np.nan, np.inf, 1], [np.nan, np.inf, 1])
    assert all(differs([got], [want]) for got, want in [(0, np.nan), (np.nan, 0), (np.inf, -np.inf), (np.inf, 3e38)])


def test_steps_are_relative_and_subnormals_count_as_zero():
    assert not differs([6.4e11 + 65536, 1e-40], [6.4e11, 0])
    assert differs([1.001e-20], [1e-20]) and differs([1, 1], [1])


def test_a_jump_at_a_threshold_widens_only_its_own_element():
    reference = np.full(20, 3, np.float32)
    probe = reference + (np.arange(20) == 4)

    allowance = noise.measured(reference, [probe], 16, 64)

    assert deviation(probe, reference, allowance).agrees
    assert not deviation(np.roll(probe, 1), reference, allowance).agrees


def test_an_integer_that_a_probe_flips_is_counted_and_not_judged():
    allowance = noise.measured(np.array([1, 2]), [np.array([0, 2])], 16, 64)

    assert (deviation(np.array([0, 2]), np.array([1, 2]), allowance).unjudged, allowance.unjudged.tolist()) == (
        1,
        [True, False],
    )
    assert not deviation(np.array([1, 3]), np.array([1, 2]), allowance).agrees


def test_a_range_allows_rounding_and_nothing_more():
    unit, reference = Invariant("y", "range", low=0, high=1), np.float32([0.5, 0.5])

    assert violation(unit, np.float32([1.0000001, -1.2e-7]), reference) is None
    assert violation(unit, np.float32([0.5, -0.27]), reference).value == pytest.approx(-0.27)


def test_a_row_fact_is_held_only_where_the_source_has_it():
    norm, reference = Invariant("y", "norm"), np.float32([[0.6, 0.8], [0, 0]])

    assert violation(norm, reference, reference) is None
    assert violation(norm, reference * 2, reference).rows == 1


KERNEL = rng.standard_normal((3, 3, 4, 8)).astype(np.float32)
FOLDED = (KERNEL * rng.uniform(-2, 2, 8).astype(np.float32)).transpose(3, 2, 0, 1)


def spoilt(kernel):
    kernel = kernel.copy()
    kernel[2, 1] = 0
    return kernel


@pytest.mark.parametrize(
    ("stored", "kinds"),
    [
        (KERNEL.transpose(3, 2, 0, 1), []),
        (rng.permutation(KERNEL.ravel()), []),
        (FOLDED, ["scaled"]),
        (FOLDED.astype(np.float16).astype(np.float32), ["rounded"]),
        (KERNEL.astype(ml_dtypes.bfloat16).astype(np.float32), ["rounded"]),
        (spoilt(FOLDED), ["altered"]),
        (rng.standard_normal((8, 4, 3, 3)).astype(np.float32), ["different"]),
    ],
)
def test_weights_are_compared_through_layouts_and_folding(stored, kinds):
    report = weights.compare(EMPTY, {"w": KERNEL}, EMPTY, {"v": stored})

    assert [difference.kind for difference in report.differences] == kinds
    assert report.stale == (kinds == ["different"])


def round_trip(array):
    file = io.BytesIO()
    return unpack(pack({"a": [array]}, file), file)["a"][0]


@given(
    arrays.arrays(
        st.sampled_from(["f2", "f4", "f8", "i1", "u8", "?", "c8"]), arrays.array_shapes(min_dims=0, min_side=0)
    )
)
def test_arrays_cross_between_processes_unchanged(array):
    back = round_trip(array.T)

    assert (back.dtype, back.shape, back.tobytes()) == (array.dtype, array.T.shape, array.T.tobytes())


@given(st.lists(st.binary()))
def test_strings_keep_their_trailing_zero_bytes(items):
    assert round_trip(as_strings([*items, b"end\0\0"])).tolist() == [*items, b"end\0\0"]


def test_bfloat16_keeps_its_type():
    assert round_trip(np.array([1.5], ml_dtypes.bfloat16)).dtype == ml_dtypes.bfloat16


def test_kernels_of_one_size_pair_up_under_scales_of_both_signs():
    kernels = {name: rng.standard_normal((3, 3, 16, 16)).astype(np.float32) for name in "abc"}
    scale = np.float32([1e-3, -2] * 4 + [-1e-3, 2] * 4)
    stored = {name.upper(): (kernel * scale).transpose(3, 2, 0, 1).copy() for name, kernel in reversed(kernels.items())}
    stored["B"][5, 5, 1, 1] += 1

    report = weights.compare(EMPTY, kernels, EMPTY, stored)

    assert {(d.source, d.file, d.kind) for d in report.differences} == {
        ("a", "A", "scaled"),
        ("b", "B", "altered"),
        ("c", "C", "scaled"),
    }
