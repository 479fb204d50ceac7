"""What diagnosis tries turning off in onnxruntime, in order."""

from __future__ import annotations

import dataclasses

from xrt.extend import Passes, Switch

# Its graph transformers and rewrite rules. It ignores a name that it does not have.
_PASSES = """
    ConstantFolding ConstantSharing CommonSubexpressionElimination DoubleQDQPairsRemover EnsureUniqueDQForNodeUnit
    FreeDimensionOverrideTransformer MatMulAddFusion ReshapeFusion TransposeOptimizer QDQPropagationTransformer
    EliminateIdentity EliminateSlice EliminateDropout UnsqueezeElimination ExpandElimination CastElimination
    CastChainElimination NoopElimination PreShapeNodeElimination DivMulFusion FuseReluClip GemmSumFusion
    GemmTransposeFusion NotWhereFusion ConvAddFusion ConvMulFusion ConvBNFusion Pad_Fusion
    MatMul_BatchNormalization_Fusion LabelEncoderFusion ClipQuantRewrite ReluQuantRewrite GeluFusionL1
    LayerNormFusionL1 GeluFusionL2 LayerNormFusionL2 GeluFusion LayerNormFusion SimplifiedLayerNormFusion
    SkipLayerNormFusion EmbedLayerNormFusion AttentionFusion BiasGeluFusion FastGeluFusion QuickGeluFusion
    GeluApproximation BiasSoftmaxFusion BiasDropoutFusion GemmActivationFusion ConvActivationFusion
    ConvAddActivationFusion MatmulTransposeFusion MatMulScaleFusion MatMulActivationFusion
    MatMulIntegerToFloatFusion DynamicQuantizeMatMulFusion GatherSliceToSplitFusion GatherToSliceFusion
    GroupQueryAttentionFusion QDQS8ToU8Transformer QDQSelectorActionTransformer QDQFinalCleanupTransformer
    TransposeOptimizer_CPUExecutionProvider NchwcTransformer NhwcTransformer Level1_RuleBasedTransformer
    Level2_RuleBasedTransformer
""".split()


def _without(names: list[str]) -> Switch:
    what = f"onnxruntime's optimiser pass {' with '.join(names)}"
    return Switch(what, f"set InferenceSession(..., disabled_optimizers={names})", {"disable": names})


def _entry(key: str, value: str) -> str:
    return f'set SessionOptions.add_session_config_entry("{key}", "{value}")'


def _level(level: str) -> Switch:
    advice = f"set SessionOptions.graph_optimization_level = {level}"
    return Switch("onnxruntime's optimiser", advice, {"level": level}, only_in=("",))


SWITCHES: tuple[Switch | Passes, ...] = (
    # On x86 without VNNI, pairs of uint8 x int8 products are added in 16 bits. An optimiser pass swaps the kernel.
    Switch(
        "the fast int8 kernel, whose sums saturate on a CPU without VNNI,",
        f"quantise with reduce_range=True, or {_entry('session.x64quantprecision', '1')}",
        {"config": {"session.x64quantprecision": "1"}},
        mode="",
        only_for="int8",
        lossy=True,
        saturates=True,
    ),
    # It quantises float weights that stand between quantised tensors, on a grid of its own.
    dataclasses.replace(_without(["WeightBiasQuantization"]), only_in=("",), lossy=True),
    Switch(
        "the fusion into MatMulNBits, which rounds activations to 8 bits,",
        _entry("session.qdq_matmulnbits_accuracy_level", "1"),
        {"config": {"session.qdq_matmulnbits_accuracy_level": "1"}},
        only_for="int4",
        lossy=True,
    ),
    Passes(tuple(_PASSES), _without, only_in=("",)),
    *map(_level, ("ORT_ENABLE_EXTENDED", "ORT_ENABLE_BASIC", "ORT_DISABLE_ALL")),
)
